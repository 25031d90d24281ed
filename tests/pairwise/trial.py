"""Serve one case of the pairwise design, and compare its logprobs with transformers'."""

import re
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import cache

import torch
from vllm import PoolingParams

from tests.pairwise.axes import choices_of, features_of
from tests.pairwise.design import is_inexact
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

# The options on which a prefill and a decode server must agree.
_SHARED_PD_OPTIONS = (
    "model_impl",
    "kv_cache_dtype",
    "speculative_config",
    "enable_lora",
    "max_lora_rank",
)
_FAMILY_OPTIONS = {
    "images": images.OPTIONS,
    "encoder": {
        "runner": "pooling",
        "pooler_config": {"task": "token_embed"},
        "max_num_batched_tokens": 256,
    },
}
_QUANTIZED_MODULES = "_proj", "_proj_with_mqa", "_proj_qkv", "_proj_qkvz", ".experts"
_LORA_TARGETS = (
    r"(?!.*visual).*\.(q_proj|q_b_proj|wq_b|v_proj|o_proj|o_b_proj|out_proj|(gate|up|down)_proj)"
)


def options_of(case):
    """Return the keyword arguments of `cluster` for the case."""
    options, settings, family = dict(_FAMILY_OPTIONS.get(case["family"], {})), {}, case["family"]
    for choice in choices_of(case):
        options |= choice.options
        for key, value in choice.settings.items():
            settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    if case["spec"] != "none":
        options["speculative_config"] = drafter_of(family, case["spec"])
        settings = settings | FIXED_DRAFT_LENGTH
    # vLLM's own code for Gemma returns no aux hidden states.
    if (family, case["spec"]) == ("sliding_window", "eagle_or_mtp"):
        options["model_impl"] = "transformers"
    if case["layer sharding"] == "on" and family == "v4":
        settings["layer_sharding"] = ["wo_b"]
    if case["projection tp"] == "on" and family == "images":
        # This family has MoE layers only.
        del settings["finegrained_tp_config"]["mlp_tensor_parallel_size"]
    return options | {"settings": settings}


@contextmanager
def serving(case):
    """Yield the case's engine, and a function from prompts to outputs."""
    model, options = model_of(case["family"], case["weights"]).served, options_of(case)
    if case["pd"] == "off":
        with cluster(model, **options) as ranks:
            yield ranks, ranks.generate
        return
    peer_options = _FAMILY_OPTIONS.get(case["family"], {}) | {
        x: deepcopy(options[x]) for x in _SHARED_PD_OPTIONS if x in options
    }
    sides = (options, peer_options) if case["pd"] == "prefill" else (peer_options, options)
    with transport_setup("tcp") as transport:
        with_timeouts = transport._replace(extra=transport.extra | {"timeout": 60, "lease": 60})
        with pd_pair(model, with_timeouts, *sides, "fail") as servers:
            yield getattr(servers, case["pd"]), servers.generate_concurrently
            assert servers.decode.metric("piton_transfer_received_bytes") > 0


def _prompts(family):
    """Return prompts of rising length. The last has text only."""
    if family == "images":
        text = images.image_prompt(IMAGES, "Nothing but words, and many of them. " * 4)
        return [*images.prompts(IMAGES)[:2], text]
    return [{"prompt_token_ids": each} for each in random_prompts(1, 31, 70, 200)]


@cache
def _oracle(family, weights):
    folder = model_of(family, weights).decoded
    if family == "images":
        return images.ImageOracle(folder, [], [])
    return (DSAOracle if family in ("dsa", "v4") else Oracle)(folder)


def _with_model(oracle, model):
    clone = copy(oracle)
    clone.model = model
    return clone


def _to_int8(module, inputs):
    scales = inputs[0].float().abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
    return ((inputs[0] / scales).round() * scales).to(inputs[0].dtype), *inputs[1:]


def _quantized_oracle(oracle, case):
    """Return transformers in bfloat16, which for W8A8 also quantizes its linear inputs."""
    model = deepcopy(oracle.model).bfloat16()
    for name, module in model.named_modules() if case["weights"] == "w8a8" else ():
        if name.endswith(_QUANTIZED_MODULES) and "visual" not in name:
            module.register_forward_pre_hook(_to_int8)
    return _with_model(oracle, model)


@torch.no_grad()
def _hidden_states(oracle, output):
    ids = torch.tensor([output.prompt_token_ids])
    return oracle.model(ids, output_hidden_states=True).hidden_states[-1][0].float()


def _assert_agrees(case, oracle, outputs):
    if case["family"] == "encoder":
        actual, expected = (lambda x: x.outputs.data), _hidden_states
        worst = torch.cat([actual(x) - expected(oracle, x) for x in outputs]).abs().max()
    else:
        actual, expected = reported, lambda reference, x: reference.expected(x)
        worst = None if is_inexact(case) else oracle.worst_error(outputs)
    if not is_inexact(case):
        assert worst < FLOAT32_BOUND
        return
    truth, quantized = (
        torch.cat([expected(oracle, x) for x in outputs]),
        _quantized_oracle(oracle, case),
    )
    ours = torch.cat(list(map(actual, outputs)))
    theirs = torch.cat([expected(quantized, x) for x in outputs])
    bound = 2 * (theirs - truth).abs().mean()
    assert (ours - truth).abs().mean() < bound
    if case["family"] != "encoder":
        tokens, end = all_tokens(last := outputs[-1]), len(last.prompt_token_ids)
        wrong = oracle.expected(last, tokens[:end][::-1] + tokens[end:])
        assert (wrong - reported(last)).abs().mean() > bound


def _adapted(base):
    """Make a LoRA adapter. It names targets in full, or peft would match routed experts too."""
    names = [name for name, _ in base.model.named_modules() if re.fullmatch(_LORA_TARGETS, name)]
    # A rounding that changes an expert sets the error of an inexact case, so that error must not
    # depend on which tests ran before.
    return make_lora(base, seed=1, target_modules=names)


def _names_of_features(case):
    return [each.name for each in features_of(case) if (case["family"], each) != ("images", MLP_TP)]


def _answered(outputs):
    assert [each for each in outputs if isinstance(each, str)] == []
    return outputs


def assert_works(case):
    family, base = case["family"], _oracle(case["family"], case["weights"])
    users = [(None, base)]
    if case["lora"] == "on":
        request, result = _adapted(base)
        users.append((request, _with_model(base, result.model)))
    prompts = _prompts(family)
    requests = [prompt | {"adapter": request} for request, _ in users for prompt in prompts]
    sampling = {"max_tokens": 10} | (images.TEXT_TOKENS_ONLY if family == "images" else {})
    if case["spec"] != "none":
        # Drafter and target share the sampling noise, so even an untrained drafter is often right.
        sampling |= {"temperature": 2, "seed": 1}
    if family == "encoder":
        sampling = {"params": [PoolingParams(task="token_embed", use_activation=False)]}

    with serving(case) as (ranks, generate):
        rounds = [_answered(generate(requests, **sampling)) for _ in range(2)]
        assert all(ranks.ask("features_on", _names_of_features(case)))
        if case["spec"] != "none" and case["pd"] != "prefill":
            assert ranks.metric(ACCEPTED) > 0
    if case["pd"] == "off":
        assert (rounds[1][-1].num_cached_tokens > 0) == (case["prefix caching"] == "on")

    for index, (_, oracle) in enumerate(users):
        outputs = [
            x
            for result in rounds
            for x in result[index * len(prompts) : (index + 1) * len(prompts)]
        ]
        if family == "images":
            oracle = copy(oracle)
            oracle.read(prompts * len(rounds), outputs)
        _assert_agrees(case, oracle, outputs)
