"""What a step of a dense model costs on the real wheel, at Qwen3-8B's widths on an A2."""

import pytest

from tests.support.null_cann import budgets, log
from tests.support.null_cann.engines import BATCH, on_null_cann
from tests.support.null_cann.models import write_qwen3

pytestmark = pytest.mark.null_cann
NUM_LAYERS, FIA = 3, "FusedInferAttention"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = write_qwen3(tmp_path_factory.mktemp("qwen3"), num_hidden_layers=NUM_LAYERS)
    with on_null_cann(model, "A2") as engine:
        yield engine


@pytest.fixture(scope="module")
def step(engine):
    return engine.decode(**budgets.SAMPLED)[0][1]


@pytest.mark.parametrize("case", budgets.OPTIONS)
def test_a_decode_step_has_one_sync_and_no_blocking_copy(engine, case):
    budgets.assert_decode_budgets(engine, engine.decode(**budgets.OPTIONS[case]))


def test_a_layer_has_at_most_10_kernels(step):
    assert [call.operands[0].shape[0] for call in step.named(FIA)] == [BATCH] * NUM_LAYERS
    assert len(step.kernels_of_a_layer(FIA)) <= 10


def test_the_sampler_has_at_most_12_kernels_with_top_k_and_top_p(step):
    assert len(step.sampler_kernels) <= 12 and step.named("ApplyTopKTopP")


def test_the_sampler_launches_the_same_kernels_for_any_batch(engine):
    few, many = (engine.decode(batch, **budgets.EVERY_FEATURE) for batch in (3, BATCH))
    budgets.assert_decode_budgets(engine, many)
    assert [x.name for x in few[0][1].sampler_kernels] == [
        x.name for x in many[0][1].sampler_kernels
    ]


def test_one_copy_and_the_replay_come_before_the_sync_and_the_task_updates(step):
    order = [
        "update" if call.phase == "update" else call.name if call.kind != "sync" else "sync"
        for call in step.calls
        if call.kind in ("copy", "graph", "sync") or call.phase == "update"
    ]
    assert order[: 3 + NUM_LAYERS] == ["host to npu", "replay", "sync", *["update"] * NUM_LAYERS]


def test_a_prefill_is_not_padded_and_does_not_wait(engine):
    by_rank = engine.run([100, 30, 7], max_tokens=1)
    prefill = next(step for step in by_rank[0] if step.named(FIA))
    assert not prefill.replayed and not prefill.count("blocking copy")
    assert prefill.count("sync") <= 1
    assert [call.operands[0].shape[0] for call in prefill.named(FIA)] == [137] * NUM_LAYERS
    budgets.assert_all_on_ai_cores(engine, by_rank)


def test_memory_comes_in_expandable_segments_and_the_kv_cache_by_layer(engine):
    calls = engine.calls()
    assert "aclrtMallocPhysical" in {call.name for call in log.of_kind(calls, "memory")}
    zeroed = (x.operands[0] for x in log.of_kind(calls, "kernel") if x.name == "aclnnInplaceZero")
    assert sum(x.dtype == "uint8" and x.shape[0] > 1 << 30 for x in zeroed) == NUM_LAYERS


@pytest.mark.full
@pytest.mark.parametrize(("scheme", "budget"), [("W8A8", 12), ("W8A8_DYNAMIC", 12)])
def test_w8a8_adds_two_kernels_to_a_layer(tmp_path, scheme, budget):
    with on_null_cann(write_qwen3(tmp_path, scheme, num_hidden_layers=2), "A3") as engine:
        budgets.assert_decode_budgets(engine, steps := engine.decode(**budgets.SAMPLED))
    assert len(steps[0][1].kernels_of_a_layer(FIA)) <= budget


@pytest.mark.full
def test_dynamic_rope_and_the_other_kinds_of_logprobs_keep_the_budgets(tmp_path):
    rope = {"max_position_embeddings": 4, "rope_scaling": {"rope_type": "dynamic", "factor": 1024}}
    model = write_qwen3(tmp_path, num_hidden_layers=1, **rope)
    with on_null_cann(model, "A2", logprobs_mode="processed_logprobs") as engine:
        budgets.assert_decode_budgets(engine, engine.decode(7, **budgets.EVERY_FEATURE))
        budgets.assert_all_on_ai_cores(engine, engine.run([200], max_tokens=1, prompt_logprobs=2))
