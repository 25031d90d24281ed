"""Serves a row of the design, and holds what it gives against transformers."""

import re
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import cache

import torch
from vllm import PoolingParams

from tests.pairwise.axes import choices_of, features_of
from tests.pairwise.design import is_rounded
from tests.pairwise.models import IMAGES, drafter_of, model_of
from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.drafters.checks import ACCEPTED, FIXED_DRAFT_LENGTH
from tests.support.families import images
from tests.support.families.adapters import make_lora
from tests.support.families.ties import DSAOracle
from tests.support.oracle import FLOAT32_BOUND, Oracle, all_tokens, reported
from vllm_piton.plugin.config.features import MLP_TP

# What both servers of a pair must have alike.
_COMMON = "model_impl", "kv_cache_dtype", "speculative_config", "enable_lora", "max_lora_rank"
_OF_FAMILY = {
    "images": images.OPTIONS,
    "encoder": {
        "runner": "pooling",
        "pooler_config": {"task": "token_embed"},
        "max_num_batched_tokens": 256,
    },
}
_WITH_CODES = "_proj", "_proj_with_mqa", "_proj_qkv", "_proj_qkvz", ".experts"
_ADAPTED = (
    r"(?!.*visual).*\.(q_proj|q_b_proj|wq_b|v_proj|o_proj|o_b_proj|out_proj|(gate|up|down)_proj)"
)


def options_of(row):
    """For `cluster`."""
    options, settings, family = dict(_OF_FAMILY.get(row["family"], {})), {}, row["family"]
    for choice in choices_of(row):
        options |= choice.options
        for key, value in choice.settings.items():
            settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    if row["drafts"] != "none":
        options["speculative_config"] = drafter_of(family, row["drafts"])
        settings = settings | FIXED_DRAFT_LENGTH
    # vLLM's own code for Gemma gives no inner states.
    if (family, row["drafts"]) == ("windows", "head"):
        options["model_impl"] = "transformers"
    if row["streamed"] == "on" and family == "v4":
        settings["layer_sharding"] = ["wo_b"]
    if row["projections"] == "on" and family == "images":
        # All its MLPs are mixtures.
        del settings["finegrained_tp_config"]["mlp_tensor_parallel_size"]
    return options | {"settings": settings}


@contextmanager
def serving(row):
    """Gives the row's engine, and a function from prompts to outputs."""
    model, own = model_of(row["family"], row["weights"]).served, options_of(row)
    if row["split"] == "off":
        with cluster(model, **own) as ranks:
            yield ranks, ranks.generate
        return
    other = _OF_FAMILY.get(row["family"], {}) | {x: deepcopy(own[x]) for x in _COMMON if x in own}
    sides = (own, other) if row["split"] == "prefill" else (other, own)
    with transport_setup("tcp") as over:
        patient = over._replace(extra=over.extra | {"timeout": 60, "lease": 60})
        with pd_pair(model, patient, *sides, "fail") as servers:
            yield getattr(servers, row["split"]), servers.generate_concurrently
            assert servers.decode.metric("piton_transfer_received_bytes") > 0


def _prompts(family):
    """The last is the longest, and is text."""
    if family == "images":
        text = images.image_prompt(IMAGES, "Nothing but words, and many of them. " * 4)
        return [*images.prompts(IMAGES)[:2], text]
    return [{"prompt_token_ids": each} for each in random_prompts(1, 31, 70, 200)]


@cache
def _oracle(family, weights):
    folder = model_of(family, weights).decoded
    if family == "images":
        return images.ImageOracle(folder, [], [])
    return (DSAOracle if family in ("sparse", "v4") else Oracle)(folder)


def _with_model(oracle, model):
    own = copy(oracle)
    own.model = model
    return own


def _to_int8(module, given):
    scales = given[0].float().abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
    return ((given[0] / scales).round() * scales).to(given[0].dtype), *given[1:]


def _rounding(oracle, row):
    """transformers in bfloat16, which for W8A8 also rounds the inputs of its projections."""
    model = deepcopy(oracle.model).bfloat16()
    for name, module in model.named_modules() if row["weights"] == "w8a8" else ():
        if name.endswith(_WITH_CODES) and "visual" not in name:
            module.register_forward_pre_hook(_to_int8)
    return _with_model(oracle, model)


@torch.no_grad()
def _states(oracle, output):
    ids = torch.tensor([output.prompt_token_ids])
    return oracle.model(ids, output_hidden_states=True).hidden_states[-1][0].float()


def _assert_agrees(row, oracle, outputs):
    if row["family"] == "encoder":
        actual, expected = (lambda x: x.outputs.data), _states
        worst = torch.cat([actual(x) - expected(oracle, x) for x in outputs]).abs().max()
    else:
        actual, expected = reported, lambda own, x: own.expected(x)
        worst = None if is_rounded(row) else oracle.worst_error(outputs)
    if not is_rounded(row):
        assert worst < FLOAT32_BOUND
        return
    truth, rounding = torch.cat([expected(oracle, x) for x in outputs]), _rounding(oracle, row)
    ours = torch.cat(list(map(actual, outputs)))
    theirs = torch.cat([expected(rounding, x) for x in outputs])
    bound = 2 * (theirs - truth).abs().mean()
    assert (ours - truth).abs().mean() < bound
    if row["family"] != "encoder":
        tokens, end = all_tokens(last := outputs[-1]), len(last.prompt_token_ids)
        wrong = oracle.expected(last, tokens[:end][::-1] + tokens[end:])
        assert (wrong - reported(last)).abs().mean() > bound


def _adapted(base):
    """By their full names, since peft would take a short one for the routed experts' too."""
    names = [name for name, _ in base.model.named_modules() if re.fullmatch(_ADAPTED, name)]
    return make_lora(base, target_modules=names)


def _names_of_features(row):
    return [each.name for each in features_of(row) if (row["family"], each) != ("images", MLP_TP)]


def _answered(outputs):
    assert [each for each in outputs if isinstance(each, str)] == []
    return outputs


def assert_works(row):
    family, base = row["family"], _oracle(row["family"], row["weights"])
    users = [(None, base)]
    if row["lora"] == "on":
        request, own = _adapted(base)
        users.append((request, _with_model(base, own.model)))
    prompts = _prompts(family)
    asked = [prompt | {"adapter": request} for request, _ in users for prompt in prompts]
    given = {"max_tokens": 10} | (images.TEXT_TOKENS_ONLY if family == "images" else {})
    if row["drafts"] != "none":
        # They share the noise, so when that decides, even an untrained drafter is often right.
        given |= {"temperature": 2, "seed": 1}
    if family == "encoder":
        given = {"params": [PoolingParams(task="token_embed", use_activation=False)]}

    with serving(row) as (ranks, generate):
        rounds = [_answered(generate(asked, **given)) for _ in range(2)]
        assert all(ranks.ask("features_on", _names_of_features(row)))
        if row["drafts"] != "none" and row["split"] != "prefill":
            assert ranks.metric(ACCEPTED) > 0
    if row["split"] == "off":
        assert (rounds[1][-1].num_cached_tokens > 0) == (row["prefixes"] == "on")

    for nth, (_, oracle) in enumerate(users):
        outputs = [x for own in rounds for x in own[nth * len(prompts) : (nth + 1) * len(prompts)]]
        if family == "images":
            oracle = copy(oracle)
            oracle.read(prompts * len(rounds), outputs)
        _assert_agrees(row, oracle, outputs)
