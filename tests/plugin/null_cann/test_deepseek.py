"""What DeepSeek V3's steps cost on the real wheel, in W8A8 at its own widths, on four NPUs."""

import pytest

from benchmarks.sizing import V3, V3_2, Sizing
from tests.support.null_cann import budgets
from tests.support.null_cann.engines import BATCH, on_null_cann
from tests.support.null_cann.models import DEEPSEEK_V3_2, write_deepseek

pytestmark = pytest.mark.null_cann
NUM_LAYERS, NUM_DRAFTS, FIA = 2, 3, "FusedInferAttention"
MTP = {
    "speculative_config": {"method": "mtp", "num_speculative_tokens": NUM_DRAFTS},
    "settings": {"fixed_draft_length": True},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("deepseek"), num_hidden_layers=NUM_LAYERS)


def assert_an_idle_rank_computes_one_token(engine, num_tokens):
    """The first DP rank gets three prompts. The last takes part in its MoE layers alone."""
    by_rank = engine.run([num_tokens // 2, num_tokens // 2 - 20, 20], engines=[0], max_tokens=1)
    busy, idle = (
        max(steps, key=lambda step: len(step.calls)) for steps in by_rank[:: len(by_rank) - 1]
    )
    tokens_of = lambda step: {x.operands[0].shape[0] for x in step.named("KvRmsNormRope")}  # noqa: E731
    assert num_tokens in tokens_of(busy) and max(tokens_of(idle)) <= 2
    budgets.assert_all_on_ai_cores(engine, by_rank)
    return busy


class TestTp2Dp2WithMc2OnAnA3:
    @pytest.fixture(scope="class")
    def engine(self, model):
        with on_null_cann(model, "A3", {"HCCL_BUFFSIZE": "1024"}, tp=2, dp=2, ep=True) as engine:
            yield engine

    @pytest.mark.parametrize("case", budgets.OPTIONS)
    def test_a_decode_step_has_one_sync_and_no_blocking_copy(self, engine, case):
        budgets.assert_decode_budgets(engine, engine.decode(2 * BATCH, **budgets.OPTIONS[case]))

    def test_an_moe_layer_has_at_most_30_kernels(self, engine):
        for steps in engine.decode(2 * BATCH, **budgets.SAMPLED):
            dispatched = [x.operands[0].shape for x in steps[1].named("MoeDistributeDispatch")]
            assert dispatched == [(BATCH // 2, V3.hidden_size)] * NUM_LAYERS
            assert len(steps[1].kernels_of_a_layer("MoeDistributeDispatch")) <= 30

    def test_prompts_share_attention_calls_and_an_idle_rank_computes_none(self, engine):
        busy = assert_an_idle_rank_computes_one_token(engine, 600)
        assert len(busy.named(FIA)) == len(busy.named("MoeDistributeDispatch")) == NUM_LAYERS
        assert not busy.count("blocking copy")


class TestDp4WithMtpOnAnA2:
    @pytest.fixture(scope="class")
    def engine(self, model):
        with on_null_cann(model, "A2", dp=4, ep=True, **MTP) as engine:
            yield engine

    def test_at_most_6_gib_are_set_aside_for_steps_of_4096_tokens(self, engine):
        computed = Sizing(V3, 1, 4).step_bytes(4096, BATCH, 4096, NUM_DRAFTS, mc2_tokens=0)
        for demand in engine.ranks.ask("demand"):
            assert 0.8 * computed < demand.worst_step <= min(computed, 6 << 30)

    def test_tokens_are_quantized_before_they_are_expanded_in_chunks(self, engine):
        busy = assert_an_idle_rank_computes_one_token(engine, 4096)
        expanded = [
            max(x.operands, key=lambda y: len(y.shape) == 2 and y.shape[0])
            for x in busy.named("MoeInitRouting")
        ]
        assert {operand.dtype for operand in expanded} == {"int8"}
        assert max(operand.shape[0] for operand in expanded) == 4 * 4096 * 8 // 2

    def test_drafts_are_verified_in_one_read_of_each_requests_kv_cache(self, engine):
        by_rank = engine.decode(4 * 32, max_tokens=30, temperature=0)
        step = by_rank[0][1]
        verifying = next(call for call in step.calls if call.phase == "update")
        query, *others = verifying.operands
        (block_table,) = (operand for operand in others if operand.dtype == "int32")
        assert (query.shape[0], block_table.shape[0]) == (32 * (1 + NUM_DRAFTS), 32)
        # The host waits for the target, and for each pass of the drafter.
        budgets.assert_decode_budgets(engine, by_rank, max_syncs=1 + NUM_DRAFTS)


@pytest.mark.parametrize(
    ("config", "tp", "dp", "pp", "num_tokens", "max_num_seqs", "num_drafts"),
    [
        pytest.param(V3, 2, 2, 1, 16384, 8, 1, id="V3.1 prefill"),
        pytest.param(V3, 2, 1, 2, 32768, 32, 0, id="V3.1 prefill with PP", marks=pytest.mark.full),
        pytest.param(V3, 1, 4, 1, 256, 28, 1, id="V3.1 decode", marks=pytest.mark.full),
        pytest.param(V3_2, 2, 2, 1, 32560, 64, 1, id="V3.2 prefill", marks=pytest.mark.full),
    ],
)
def test_the_sizing_formula_bounds_a_servers_step(
    tmp_path, config, tp, dp, pp, num_tokens, max_num_seqs, num_drafts
):
    sparse = {"config": DEEPSEEK_V3_2} if config is V3_2 else {}
    model = write_deepseek(tmp_path, **sparse, num_hidden_layers=2 * pp, first_k_dense_replace=1)
    mtp = {"method": "mtp", "num_speculative_tokens": num_drafts} if num_drafts else None
    options = {"max_num_batched_tokens": num_tokens, "max_num_seqs": max_num_seqs}
    options |= {
        "max_model_len": 65536,
        "speculative_config": mtp,
        "enforce_eager": num_tokens > 256,
    }
    with on_null_cann(
        model, "A3", {"HCCL_BUFFSIZE": "1100"}, tp=tp, dp=dp, pp=pp, ep=True, **options
    ) as engine:
        measured = engine.ranks.ask("demand")[-1].worst_step
    sizing = Sizing(config, tp, dp, pp_size=pp)
    computed = sizing.step_bytes(
        num_tokens, max_num_seqs, 65536, num_drafts, sizing.mc2_tokens(1100), num_tokens <= 256
    )
    assert 0.8 * computed < measured <= computed
