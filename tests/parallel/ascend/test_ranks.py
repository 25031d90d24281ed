"""Several ranks on the emulation agree with transformers, through HCCL and MC2."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.sizing import Sizing, table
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
        name: write_checkpoint(own, tmp_path_factory.mktemp(name)) for name, own in configs.items()
    }


class TestAW8A8DeepSeekOnDataTensorAndExpertRanks:
    @pytest.fixture(scope="class")
    def ranks(self):
        # This buffer has room for 14 rows of a rank, so that larger steps go by all-gather.
        small = {"HCCL_BUFFSIZE": "9"}
        with on_npus(
            quantized_checkpoint(W8A8), "A3", environment=small, tp=2, dp=2, ep=True
        ) as ranks:
            yield ranks

    def test_it_agrees_through_both_exchanges(self, ranks):
        ranks.ask("record")
        outputs = ranks.generate(PROMPTS[:1], engines=[1])
        outputs += ranks.generate(PROMPTS, prompt_logprobs=2)
        assert_w8a8_agrees(outputs)
        facts, steps, cards = map(ranks.ask, ("facts", "steps", "emulated_npu"))
        assert [card.index for card in cards] == [0, 1, 2, 3]
        for own, taken, card in zip(facts, steps, cards, strict=True):
            assert not own.on_host and card.replays >= 10
            ways = {(name, rows <= 28) for name, _, rows in taken}
            assert ways == {("body", False), ("body by all-to-all", True)}
            assert {*MC2, "npu_grouped_matmul_swiglu_quant_v2", "hccl_all_gather"} <= set(
                card.calls
            )
            assert card.megabytes == {"tensor": 200, "data": 50, "experts": None}
            assert card.aside["npu_swiglu"]

    @pytest.mark.parametrize(("length", "tokens"), [(100, 1), (2, 30)])
    def test_the_sizing_formulas_hold(self, ranks, length, tokens):
        config = json.loads(Path(quantized_checkpoint(W8A8), "config.json").read_text())
        sizing = Sizing(SimpleNamespace(**config | {"vocab_size": 384}), 2, 2)
        ranks.ask("record")
        ranks.generate(random_prompts(*[length] * 4, seed=length), max_tokens=tokens)
        facts, steps, cards = map(ranks.ask, ("facts", "steps", "emulated_npu"))
        ways = {"body": sizing.all_gather_bytes, "body by all-to-all": sizing.all_to_all_bytes}
        body = sum(
            rows * (sizing.all_reduce_bytes + ways[way]) for own in steps for way, _, rows in own
        )
        expected = body + 4 * 2 * tokens * sizing.logits_bytes
        assert sum(card.sent for card in cards) == pytest.approx(expected, rel=0.03)
        assert facts[0].weight_bytes == pytest.approx(sizing.weight_bytes, rel=0.03)
        assert facts[0].cache_bytes == sizing.kv_cache_bytes * facts[0].cache_tokens


def test_the_sizing_page_has_the_computed_table():
    assert table() in (Path(__file__).parents[3] / "docs/guides/sizing.md").read_text()


SHARED = {"enable_shared_expert_dp": True}
OWN_GROUPS = {
    "finegrained_tp_config": {
        f"{kind}_tensor_parallel_size": 2 for kind in ("lmhead", "embedding", "oproj", "mlp")
    },
    "layer_sharding": ["q_b_proj"],
    "hccl_buffer_megabytes": {"mlp": 64},
}
STREAMED = {
    "enable_flashcomm2_parallel_size": 1,
    "layer_sharding": ["o_proj"],
    "enable_flashcomm1": True,
}
BALANCED = {
    "enable_eplb": True,
    "eplb_config": {"num_redundant_experts": 2, "step_interval": 4, "window_size": 4},
}
# Each with calls that every rank must make.
FLOAT_CASES = {
    "fused-reduction-in-stages": (
        "dense",
        {"tp": 2, "pp": 2, "settings": {"enable_matmul_allreduce": True}},
        "npu_mm_all_reduce_base hccl_send_recv",
    ),
    "sequence-flashcomm2-streamed": (
        "dense",
        {"tp": 2, "settings": STREAMED},
        "hccl_reduce_scatter hccl_all_to_all hccl_broadcast",
    ),
    "own-groups": ("deepseek", {"dp": 2, "settings": OWN_GROUPS}, "hccl_all_to_all hccl_broadcast"),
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
        pytest.param(*case, id=name, marks=full if nth > 1 else ())
        for nth, (name, case) in enumerate(FLOAT_CASES.items())
    ],
)
def test_a_layout_agrees(floats, family, options, calls):
    with on_npus(floats[family], **options) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        facts, cards = ranks.ask("facts"), ranks.ask("emulated_npu")
    dtype = DTYPES[options.get("chip", "A2")]
    assert_within_twice_its_own_error(
        outputs, Oracle(floats[family]), Oracle(floats[family], dtype)
    )
    for own, card in zip(facts, cards, strict=True):
        assert set(calls.split()) <= set(card.calls) and not own.on_host
        assert card.replays >= 10 or "enforce_eager" in options
        assert bool(card.aside["hccl_broadcast"]) == ("broadcast" in calls)
        assert (card.megabytes.get("mlp") == 64) == (options.get("settings") is OWN_GROUPS)


@full
def test_experts_move_between_cards_under_sequence_parallelism():
    with on_npus(quantized_checkpoint(W8A8), "A3", SHARED, tp=2, ep=True, **BALANCED) as ranks:
        before = ranks.ask("expert_maps")[0]
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        after, facts, cards = map(ranks.ask, ("expert_maps", "facts", "emulated_npu"))
    assert_w8a8_agrees(outputs)
    assert after[0] == after[1] != before
    for own, card in zip(facts, cards, strict=True):
        assert {*MC2, "hccl_send_recv"} <= set(card.calls) and card.megabytes["balancing"] == 100
        # The mixture needs nothing of the tensor-parallel group: four reductions are left of five.
        assert own.collectives["body by all-to-all"]["reduce_scatter tensor"] == 4
