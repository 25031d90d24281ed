"""Multi-rank engines on emulated NPUs match transformers, through HCCL and MC2."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.sizing import SERVERS, Sizing, servers_table, table
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.formats import dequantized_model, quantized_checkpoint
from tests.support.npu import DTYPES, on_npus
from tests.support.oracle import Oracle, assert_within_twice_its_own_error
from vllm_piton.selftest import checkpoints

pytestmark = pytest.mark.ascend
full = pytest.mark.full

PROMPTS = random_prompts(1, 2, 31, 123, 150)
W8A8 = "modelslim-published-deepseek-mc2"
MC2 = {"npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"}


def assert_w8a8_agrees(outputs):
    exact = Oracle(dequantized_model(W8A8, round_activations=False))
    assert_within_twice_its_own_error(
        outputs, exact, Oracle(dequantized_model(W8A8, torch.bfloat16))
    )


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    configs = {"dense": checkpoints.dense(), "deepseek": checkpoints.deepseek()}
    return {
        name: write_checkpoint(config, tmp_path_factory.mktemp(name))
        for name, config in configs.items()
    }


class TestW8A8DeepSeekWithDpTpAndEp:
    @pytest.fixture(scope="class")
    def ranks(self):
        # This HCCL buffer fits 14 tokens per rank, so larger steps use all-gather instead of MC2.
        small = {"HCCL_BUFFSIZE": "9"}
        with on_npus(
            quantized_checkpoint(W8A8), "A3", environment=small, tp=2, dp=2, ep=True
        ) as ranks:
            yield ranks

    def test_both_all_gather_and_mc2_match_transformers(self, ranks):
        ranks.ask("record")
        outputs = ranks.generate(PROMPTS[:1], engines=[1])
        outputs += ranks.generate(PROMPTS, prompt_logprobs=2)
        assert_w8a8_agrees(outputs)
        facts, steps, npus = map(ranks.ask, ("facts", "steps", "emulated_npu"))
        assert [npu.index for npu in npus] == [0, 1, 2, 3]
        for rank_facts, rank_steps, npu in zip(facts, steps, npus, strict=True):
            assert not rank_facts.on_host and npu.replays >= 10
            modes = {(name, num_tokens <= 28) for name, _, num_tokens in rank_steps}
            assert modes == {("backbone", False), ("backbone by all-to-all", True)}
            assert {*MC2, "npu_grouped_matmul_swiglu_quant_v2", "hccl_all_gather"} <= set(npu.calls)
            assert npu.megabytes == {"tensor": 200, "data": 50, "experts": None}
            assert npu.aside["npu_dequant_swiglu_quant"]

    @pytest.mark.parametrize(("length", "tokens"), [(100, 1), (2, 30)])
    def test_the_sizing_formulas_hold(self, ranks, length, tokens):
        config = json.loads(Path(quantized_checkpoint(W8A8), "config.json").read_text())
        sizing = Sizing(SimpleNamespace(**config | {"vocab_size": 384}), 2, 2)
        ranks.ask("record")
        # The formulas are for DP ranks that have equal steps.
        ranks.generate(random_prompts(*[length] * 4, seed=length), together=True, max_tokens=tokens)
        facts, steps, npus = map(ranks.ask, ("facts", "steps", "emulated_npu"))
        # MC2 does not send padding tokens.
        body = sum(
            padded * sizing.all_reduce_bytes
            + (padded * sizing.all_gather_bytes if mode == "backbone" else 0)
            + (real * sizing.all_to_all_bytes if mode == "backbone by all-to-all" else 0)
            for rank_steps in steps
            for mode, real, padded in rank_steps
        )
        expected = body + 4 * 2 * tokens * sizing.logits_bytes
        assert sum(npu.sent for npu in npus) == pytest.approx(expected, rel=0.03)
        assert facts[0].weight_bytes == pytest.approx(sizing.weight_bytes, rel=0.03)
        assert facts[0].cache_bytes == sizing.kv_cache_bytes * facts[0].cache_tokens


def test_the_sizing_page_has_the_computed_tables():
    page = (Path(__file__).parents[3] / "docs/guides/sizing.md").read_text()
    assert table() in page and servers_table() in page


def test_each_servers_kv_cache_holds_its_longest_request():
    assert [x for x in SERVERS if x.kv_cache_tokens < x.max_model_len] == []


SHARED = {"enable_shared_expert_dp": True}
FINEGRAINED_TP = {
    "finegrained_tp_config": {
        f"{kind}_tensor_parallel_size": 2 for kind in ("lmhead", "embedding", "oproj", "mlp")
    },
    "layer_sharding": ["q_b_proj"],
    "hccl_buffer_megabytes": {"mlp": 64},
}
LAYER_SHARDING = {
    "enable_flashcomm2_parallel_size": 1,
    "layer_sharding": ["o_proj"],
    "enable_flashcomm1": True,
}
EPLB = {
    "enable_eplb": True,
    "eplb_config": {"num_redundant_experts": 2, "step_interval": 4, "window_size": 4},
}
# Each case: the model family, engine options, and calls that every rank must make.
FLOAT_CASES = {
    "fused-reduction-in-stages": (
        "dense",
        {"tp": 2, "pp": 2, "settings": {"enable_matmul_allreduce": True}},
        "npu_mm_all_reduce_base hccl_send_recv",
    ),
    "sequence-flashcomm2-layer-sharding": (
        "dense",
        {"tp": 2, "settings": LAYER_SHARDING},
        "hccl_reduce_scatter hccl_all_to_all hccl_broadcast",
    ),
    "finegrained-tp": (
        "deepseek",
        {"dp": 2, "settings": FINEGRAINED_TP},
        "hccl_all_to_all hccl_broadcast",
    ),
    "tensor": ("dense", {"tp": 4}, "hccl_all_reduce hccl_all_gather"),
    "pipeline": ("deepseek", {"pp": 2}, "hccl_send_recv"),
    "data": ("deepseek", {"dp": 2}, "hccl_all_gather hccl_reduce_scatter"),
    "experts-eager": ("deepseek", {"tp": 2, "ep": True, "enforce_eager": True}, "hccl_all_reduce"),
    "unfused-reduction": (
        "dense",
        {"tp": 2, "chip": "A3", "settings": {"enable_matmul_allreduce": True}},
        "hccl_all_reduce",
    ),
    "310P": ("dense", {"tp": 2, "chip": "310P"}, "hccl_all_reduce"),
}


@pytest.mark.parametrize(
    ("family", "options", "calls"),
    [
        pytest.param(*case, id=name, marks=full if index > 1 else ())
        for index, (name, case) in enumerate(FLOAT_CASES.items())
    ],
)
def test_a_parallel_layout_matches_transformers(floats, family, options, calls):
    with on_npus(floats[family], **options) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        facts, npus = ranks.ask("facts"), ranks.ask("emulated_npu")
    dtype = DTYPES[options.get("chip", "A2")]
    assert_within_twice_its_own_error(
        outputs, Oracle(floats[family]), Oracle(floats[family], dtype)
    )
    for rank_facts, npu in zip(facts, npus, strict=True):
        assert set(calls.split()) <= set(npu.calls) and not rank_facts.on_host
        assert npu.replays >= 10 or "enforce_eager" in options
        assert bool(npu.aside["hccl_broadcast"]) == ("broadcast" in calls)
        assert (npu.megabytes.get("mlp") == 64) == (options.get("settings") is FINEGRAINED_TP)


@full
def test_eplb_moves_experts_between_npus_under_sequence_parallelism():
    with on_npus(quantized_checkpoint(W8A8), "A3", SHARED, tp=2, ep=True, **EPLB) as ranks:
        before = ranks.ask("expert_maps")[0]
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        after, facts, npus = map(ranks.ask, ("expert_maps", "facts", "emulated_npu"))
    assert_w8a8_agrees(outputs)
    assert after[0] == after[1] != before
    for rank_facts, npu in zip(facts, npus, strict=True):
        assert {*MC2, "hccl_send_recv"} <= set(npu.calls) and npu.megabytes["balancing"] == 100
        # The MoE layer needs no TP collective, which leaves four of the five reductions.
        assert rank_facts.collectives["backbone by all-to-all"]["reduce_scatter tensor"] == 4
