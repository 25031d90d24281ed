"""Drafters with each kind of parallelism, P/D disaggregation, preemption and quantization."""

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
    return [
        pytest.param(*values, id=name, marks=() if name in in_ci else full)
        for name, values in table
    ]


def settings(**extra):
    return {"settings": FIXED_DRAFT_LENGTH | extra}


FINEGRAINED_TP = {
    f"{kind}_tensor_parallel_size": 2 for kind in ("lmhead", "embedding", "oproj", "mlp")
}
EPLB = {
    "enable_eplb": True,
    "eplb_config": {"num_redundant_experts": 2, "step_interval": 4, "window_size": 4},
}
LAYOUTS = {
    "tp": {"tp": 2},
    "pp": {"pp": 2},
    "pp-sync": {"pp": 2, "async_scheduling": False},
    "pcp": {"pcp": 2},
    "pcp-dcp": {"pcp": 2, "dcp": 2},
    "sp": {"tp": 2, **settings(enable_flashcomm1=True)},
}
MOE_LAYOUTS = LAYOUTS | {
    "dp-ep": {"dp": 2, "ep": True},
    "dp": {"dp": 2},
    "dcp": {"tp": 2, "dcp": 2},
    "dp-pp-ep": {"dp": 2, "pp": 2, "ep": True},
    "eplb": {"dp": 2, "ep": True, **EPLB},
    "finegrained-tp": {"dp": 2, **settings(finegrained_tp_config=FINEGRAINED_TP)},
    "layer-sharding": {
        "tp": 2,
        **settings(layer_sharding=["o_proj"], enable_flashcomm2_parallel_size=1),
    },
}
PARALLEL_CASES = [
    *((f"mtp-{name}", ("mtp", "deepseek", layout)) for name, layout in MOE_LAYOUTS.items()),
    *(
        (f"{kind}-{name}", (kind, "dense", layout))
        for kind in ("draft_model", "eagle3", "dspark", "dflash2")
        for name, layout in LAYOUTS.items()
    ),
    ("dense-drafter-dp-ep", ("draft_model", "deepseek", MOE_LAYOUTS["dp-ep"])),
    ("moe-dp-ep", ("moe", "deepseek", MOE_LAYOUTS["dp-ep"])),
    ("moe-tp", ("moe", "dense", LAYOUTS["tp"])),
]


@pytest.mark.parametrize(("kind", "family", "layout"), cases(PARALLEL_CASES, "mtp-dp-ep"))
def test_a_drafter_matches_the_baseline_in_a_parallel_layout(kind, family, layout):
    with spec_decode_cluster(drafter := trained_drafter(kind, family), **layout) as ranks:
        # Any other DP rank is idle, and must still join the drafter's collectives.
        alone = ranks.generate(PROMPTS[:1], [GREEDY], engines=[layout.get("dp", 1) - 1])
        assert tokens_of(alone) == baseline_tokens(target_checkpoint(family))[0][:1]
        assert_drafts_well(ranks, drafter, family)


@full
@pytest.mark.parametrize(
    ("kind", "family", "layout"),
    [
        ("mtp", "deepseek", {"dp": 2, "ep": True}),
        ("draft_model", "dense", {"tp": 2, "pp": 2}),
        ("dspark", "dense", {"tp": 2}),
    ],
)
def test_all_ranks_use_the_same_adaptive_draft_lengths(kind, family, layout):
    with spec_decode_cluster(
        drafter := trained_drafter(kind, family), settings={}, **layout
    ) as ranks:
        ranks.ask("slow_down", 0.03)
        assert_drafts_well(ranks, drafter, family)


@full
@pytest.mark.parametrize("name", ["tp", "pp", "pp-sync", "pcp-dcp"])
def test_suffix_decoding_matches_the_baseline_in_a_parallel_layout(name):
    spec_config = {"method": "suffix", "num_speculative_tokens": 3}
    options = settings() | LAYOUTS[name]
    with cluster(target_checkpoint("dense"), speculative_config=spec_config, **options) as ranks:
        assert_ngram_drafts_well(ranks)


@full
@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("kind", ["draft_model", "eagle3", "dspark"])
def test_a_preempted_request_keeps_drafting(kind, is_async):
    prompts, drafter = random_prompts(*[30] * 6), trained_drafter(kind, "dense")
    options = {"num_gpu_blocks_override": 12, "async_scheduling": is_async}
    with spec_decode_cluster(drafter, **options) as ranks:
        outputs = ranks.generate(prompts, max_tokens=70, together=True)
        assert preemptions(outputs) > 0
        assert max(drafter_errors(ranks, drafter)) < FLOAT32_BOUND
        alone = [ranks.generate([prompt], max_tokens=70)[0] for prompt in prompts]
    assert tokens_of(outputs) == tokens_of(alone)


RECOMPUTING = {"recompute_scheduler_enable": True}
PD_CASES = {
    "eagle3": ("eagle3", "dense", "tcp", {}),
    "mtp": ("mtp", "deepseek", "tcp", {"tp": 2}),
    "draft_model": ("draft_model", "dense", "tcp", {"pp": 2}),
    "dspark": ("dspark", "dense", "tcp", {"tp": 2}),
    "eagle3-mooncake": ("eagle3", "dense", "mooncake", {}),
    "eagle3-datasystem": ("eagle3", "dense", "datasystem", {}),
}


@pytest.mark.parametrize(("kind", "family", "transport", "prefill"), cases(PD_CASES.items()))
def test_a_decode_server_drafts_from_its_first_step(kind, family, transport, prefill):
    drafter = trained_drafter(kind, family)
    common = {"speculative_config": drafter.config, "policy": "fail"}
    with (
        transport_setup(transport) as setup,
        pd_pair(drafter.model, setup, prefill, settings(**RECOMPUTING), **common) as servers,
    ):
        for recorded in ("record", "record_draft_logits"):
            servers.decode.ask(recorded)
        outputs = servers.generate_concurrently(PROMPTS[-1:], max_tokens=24)
        assert servers.decode.ask("spans")[0][:2] == [[1], [4]]
        outputs = servers.generate_sequentially(PROMPTS[:-1], max_tokens=24) + outputs
        assert max(drafter_errors(servers.decode, drafter)) < FLOAT32_BOUND
        servers.wait_until_drained()
    assert tokens_of(outputs) == baseline_tokens(target_checkpoint(family))[0]


@full
@pytest.mark.parametrize(
    ("kind", "target_quant", "drafter_quant"),
    [
        ("draft_model", None, "int8"),
        ("draft_model", "int8", None),
        ("eagle3", "int8", "int4"),
        ("dspark", "int4", "int8"),
        ("dflash2", None, "int8"),
    ],
)
def test_a_drafter_is_quantized_independently_of_its_target(kind, target_quant, drafter_quant):
    drafter, changes = trained_drafter(kind, "dense"), {"quantization": drafter_quant}
    with spec_decode_cluster(drafter, changes=changes, quantization=target_quant) as ranks:
        tokens = list(map(tokens_of, greedy_and_seeded(ranks)))
        assert acceptance_rate(ranks) > 0.2
        assert ranks.ask("are_quantized") == [[bool(target_quant), bool(drafter_quant)]]
    assert tokens == baseline_tokens(drafter.model, quantization=target_quant)


@full
def test_a_drafter_has_its_own_kv_cache_dtype():
    drafter = trained_drafter("eagle3", "dense")
    with spec_decode_cluster(drafter, changes={"kv_cache_dtype": "int8_per_token_head"}) as ranks:
        assert_matches_baseline(ranks, "dense")
        assert FLOAT32_BOUND < max(drafter_errors(ranks, drafter)) < 0.5


def with_mtp_layer(source, folder):
    """Copy a quantized checkpoint, with its last layer repeated as an MTP layer."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    count, hidden_size = config["num_hidden_layers"], config["hidden_size"]
    last, mtp = (f"model.layers.{i}." for i in (count - 1, count))
    (file,) = folder.glob("*.safetensors")
    weights = load_file(file)
    floats = {
        f"{mtp}{name}norm.weight": torch.ones(hidden_size) for name in ("e", "h", "shared_head.")
    }
    floats[f"{mtp}eh_proj.weight"] = torch.eye(hidden_size, 2 * hidden_size)
    copies = {n.replace(last, mtp): x.clone() for n, x in weights.items() if n.startswith(last)}
    save_file(weights | copies | floats, file)
    for index in folder.glob("*.index.json"):
        index.unlink()
    for description in folder.glob("quant_model_description.json"):
        kinds = json.loads(description.read_text())
        kinds |= {name.replace(last, mtp): kind for name, kind in kinds.items()}
        description.write_text(json.dumps(kinds | dict.fromkeys(floats, "FLOAT")))
    return str(folder)


@full
@pytest.mark.parametrize("case", ["fp8-block-deepseek", "modelslim-published-deepseek"])
def test_mtp_is_loaded_in_its_checkpoints_quantization_format(tmp_path, case):
    model = with_mtp_layer(quantized_checkpoint(case), tmp_path / "model")
    spec_config = {"method": "mtp", "num_speculative_tokens": 2}
    with cluster(model, speculative_config=spec_config, settings=FIXED_DRAFT_LENGTH) as ranks:
        tokens = list(map(tokens_of, greedy_and_seeded(ranks)))
        assert ranks.ask("are_quantized") == [[True, True]]
        assert ranks.metric(DRAFTED) > 100
    assert tokens == baseline_tokens(model)
