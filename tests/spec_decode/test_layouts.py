"""Drafters in each parallel mode, in split serving, under preemption, and quantized."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.drafters.checks import (
    DRAFTED,
    FIXED_DRAFT_LENGTH,
    GREEDY,
    PROMPTS,
    acceptance_rate,
    assert_drafts_well,
    assert_matches_baseline,
    assert_ngram_drafts_well,
    baseline_tokens,
    drafter_errors,
    greedy_and_seeded,
    spec_decode_cluster,
)
from tests.support.drafters.training import target_checkpoint, trained_drafter
from tests.support.engines import preemptions, tokens_of
from tests.support.formats import quantized_checkpoint
from tests.support.oracle import FLOAT32_BOUND

full = pytest.mark.full


def cases(table, *in_ci):
    return [pytest.param(*own, id=name, marks=() if name in in_ci else full) for name, own in table]


def settings(**own):
    return {"settings": FIXED_DRAFT_LENGTH | own}


OWN_GROUPS = {f"{kind}_tensor_parallel_size": 2 for kind in ("lmhead", "embedding", "oproj", "mlp")}
BALANCED = {
    "enable_eplb": True,
    "eplb_config": {"num_redundant_experts": 2, "step_interval": 4, "window_size": 4},
}
LAYOUTS = {
    "tensor": {"tp": 2},
    "stages": {"pp": 2},
    "stages-in-turn": {"pp": 2, "async_scheduling": False},
    "prefill-context": {"pcp": 2},
    "both-contexts": {"pcp": 2, "dcp": 2},
    "sequence": {"tp": 2, **settings(enable_flashcomm1=True)},
}
EXPERT_LAYOUTS = LAYOUTS | {
    "data-and-experts": {"dp": 2, "ep": True},
    "data": {"dp": 2},
    "decode-context": {"tp": 2, "dcp": 2},
    "data-in-stages": {"dp": 2, "pp": 2, "ep": True},
    "balanced": {"dp": 2, "ep": True, **BALANCED},
    "own-groups": {"dp": 2, **settings(finegrained_tp_config=OWN_GROUPS)},
    "streamed": {"tp": 2, **settings(layer_sharding=["o_proj"], enable_flashcomm2_parallel_size=1)},
}
PAIRS = [
    *((f"mtp-{name}", ("mtp", "deepseek", own)) for name, own in EXPERT_LAYOUTS.items()),
    *(
        (f"{kind}-{name}", (kind, "dense", own))
        for kind in ("draft_model", "eagle3", "dspark")
        for name, own in LAYOUTS.items()
    ),
    ("dense-drafter-data", ("draft_model", "deepseek", EXPERT_LAYOUTS["data-and-experts"])),
    ("mixture-data", ("mixture", "deepseek", EXPERT_LAYOUTS["data-and-experts"])),
    ("mixture-tensor", ("mixture", "dense", LAYOUTS["tensor"])),
]


@pytest.mark.parametrize(("kind", "family", "layout"), cases(PAIRS, "mtp-data-and-experts"))
def test_a_drafter_on_several_ranks(kind, family, layout):
    with spec_decode_cluster(own := trained_drafter(kind, family), **layout) as ranks:
        # Any other engine idles, and still makes the drafter's collectives.
        alone = ranks.generate(PROMPTS[:1], [GREEDY], engines=[layout.get("dp", 1) - 1])
        assert tokens_of(alone) == baseline_tokens(target_checkpoint(family))[0][:1]
        assert_drafts_well(ranks, own, family)


@full
@pytest.mark.parametrize(
    ("kind", "family", "layout"),
    [
        ("mtp", "deepseek", {"dp": 2, "ep": True}),
        ("draft_model", "dense", {"tp": 2, "pp": 2}),
        ("dspark", "dense", {"tp": 2}),
    ],
)
def test_ranks_follow_one_choice_of_lengths(kind, family, layout):
    with spec_decode_cluster(own := trained_drafter(kind, family), settings={}, **layout) as ranks:
        ranks.ask("slow_down", 0.03)
        assert_drafts_well(ranks, own, family)


@full
@pytest.mark.parametrize("name", ["tensor", "stages", "stages-in-turn", "both-contexts"])
def test_a_lookup_on_several_ranks(name):
    given = {"method": "suffix", "num_speculative_tokens": 3}
    options = settings() | LAYOUTS[name]
    with cluster(target_checkpoint("dense"), speculative_config=given, **options) as ranks:
        assert_ngram_drafts_well(ranks)


@full
@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("kind", ["draft_model", "eagle3", "dspark"])
def test_a_preempted_request_drafts_on(kind, is_async):
    crowd, own = random_prompts(*[30] * 6), trained_drafter(kind, "dense")
    options = {"num_gpu_blocks_override": 12, "async_scheduling": is_async}
    with spec_decode_cluster(own, **options) as ranks:
        outputs = ranks.generate(crowd, max_tokens=70, together=True)
        assert preemptions(outputs) > 0
        assert max(drafter_errors(ranks, own)) < FLOAT32_BOUND
        alone = [ranks.generate([each], max_tokens=70)[0] for each in crowd]
    assert tokens_of(outputs) == tokens_of(alone)


RECOMPUTING = {"recompute_scheduler_enable": True}
SPLITS = {
    "eagle3": ("eagle3", "dense", "tcp", {}),
    "mtp": ("mtp", "deepseek", "tcp", {"tp": 2}),
    "draft_model": ("draft_model", "dense", "tcp", {"pp": 2}),
    "dspark": ("dspark", "dense", "tcp", {"tp": 2}),
    "eagle3-mooncake": ("eagle3", "dense", "mooncake", {}),
    "eagle3-datasystem": ("eagle3", "dense", "datasystem", {}),
}


@pytest.mark.parametrize(("kind", "family", "transport", "prefill"), cases(SPLITS.items()))
def test_a_decode_server_drafts_from_its_first_step(kind, family, transport, prefill):
    own = trained_drafter(kind, family)
    both = {"speculative_config": own.config, "policy": "fail"}
    with (
        transport_setup(transport) as over,
        pd_pair(own.model, over, prefill, settings(**RECOMPUTING), **both) as servers,
    ):
        for recorded in ("record", "record_draft_logits"):
            servers.decode.ask(recorded)
        outputs = servers.generate_concurrently(PROMPTS[-1:], max_tokens=24)
        assert servers.decode.ask("spans")[0][:2] == [[1], [4]]
        outputs = servers.generate_sequentially(PROMPTS[:-1], max_tokens=24) + outputs
        assert max(drafter_errors(servers.decode, own)) < FLOAT32_BOUND
        servers.wait_until_drained()
    assert tokens_of(outputs) == baseline_tokens(target_checkpoint(family))[0]


@full
@pytest.mark.parametrize(
    ("kind", "of_target", "of_drafter"),
    [
        ("draft_model", None, "int8"),
        ("draft_model", "int8", None),
        ("eagle3", "int8", "int4"),
        ("dspark", "int4", "int8"),
    ],
)
def test_a_drafter_is_quantized_apart_from_its_target(kind, of_target, of_drafter):
    own, changes = trained_drafter(kind, "dense"), {"quantization": of_drafter}
    with spec_decode_cluster(own, changes=changes, quantization=of_target) as ranks:
        tokens = list(map(tokens_of, greedy_and_seeded(ranks)))
        assert acceptance_rate(ranks) > 0.2
        assert ranks.ask("are_quantized") == [[bool(of_target), bool(of_drafter)]]
    assert tokens == baseline_tokens(own.model, quantization=of_target)


@full
def test_a_drafter_has_a_cache_type_of_its_own():
    own = trained_drafter("eagle3", "dense")
    with spec_decode_cluster(own, changes={"kv_cache_dtype": "int8_per_token_head"}) as ranks:
        assert_matches_baseline(ranks, "dense")
        assert FLOAT32_BOUND < max(drafter_errors(ranks, own)) < 0.5


def with_mtp_layer(source, folder):
    """A quantized checkpoint, whose last layer is there once more."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    count, width = config["num_hidden_layers"], config["hidden_size"]
    last, own = (f"model.layers.{each}." for each in (count - 1, count))
    (file,) = folder.glob("*.safetensors")
    weights = load_file(file)
    floats = {f"{own}{name}norm.weight": torch.ones(width) for name in ("e", "h", "shared_head.")}
    floats[f"{own}eh_proj.weight"] = torch.eye(width, 2 * width)
    copies = {n.replace(last, own): x.clone() for n, x in weights.items() if n.startswith(last)}
    save_file(weights | copies | floats, file)
    for index in folder.glob("*.index.json"):
        index.unlink()
    for described in folder.glob("quant_model_description.json"):
        kinds = json.loads(described.read_text())
        kinds |= {name.replace(last, own): kind for name, kind in kinds.items()}
        described.write_text(json.dumps(kinds | dict.fromkeys(floats, "FLOAT")))
    return str(folder)


@full
@pytest.mark.parametrize("case", ["fp8-block-deepseek", "modelslim-published-deepseek"])
def test_mtp_comes_in_its_checkpoints_format(tmp_path, case):
    model = with_mtp_layer(quantized_checkpoint(case), tmp_path / "model")
    given = {"method": "mtp", "num_speculative_tokens": 2}
    with cluster(model, speculative_config=given, settings=FIXED_DRAFT_LENGTH) as ranks:
        tokens = list(map(tokens_of, greedy_and_seeded(ranks)))
        assert ranks.ask("are_quantized") == [[True, True]]
        assert ranks.metric(DRAFTED) > 100
    assert tokens == baseline_tokens(model)
