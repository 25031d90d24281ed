"""Speculative decoding on the emulation of Ascend."""

import pytest
from vllm import EngineArgs

from tests.support.checkpoints import write_checkpoint
from tests.support.disaggregation import TransportSetup, pd_pair, transport_setup
from tests.support.drafters.checks import (
    FIXED_DRAFT_LENGTH,
    GREEDY,
    PROMPTS,
    acceptance_rate,
    baseline_tokens,
    draft_records,
    drafter_errors,
    errors_of,
    greedy_and_seeded,
    spec_decode_cluster,
)
from tests.support.drafters.deepseek_v4 import deepseek_v4_dspark
from tests.support.drafters.networks import DFlash2
from tests.support.drafters.training import trained_drafter
from tests.support.engines import tokens_of
from tests.support.npu import DTYPES, on_npus
from tests.support.oracle import Oracle, assert_within_twice_its_own_error
from vllm_piton.plugin.engine.configure import device_of
from vllm_piton.plugin.forward.parallel_setup import may_skip_dp_token_sync
from vllm_piton.selftest import checkpoints

pytestmark = pytest.mark.ascend
full = pytest.mark.full
# The error bound of a logprob in bfloat16. Against another position's logits, it is above 1.
BOUND = 0.25
# The last fills four blocks, as the oracle's check of a wrong block needs.
FEW_PROMPTS = [PROMPTS[0], PROMPTS[-1]]


def assert_draft_logits_match(ranks, drafter):
    """Compare with plain torch, except for the few tokens whose rounding picks another expert."""
    errors = sorted(drafter_errors(ranks, drafter))
    assert errors[len(errors) * 9 // 10] < BOUND


@pytest.mark.parametrize(
    ("kind", "family", "options"),
    [
        ("eagle3", "npu dense", {}),
        pytest.param("mtp", "npu deepseek", {}, marks=full),
        pytest.param("eagle3", "npu dense", {"tp": 2}, marks=full),
        pytest.param("eagle3", "npu dense", {"chip": "310P"}, marks=full),
        pytest.param("eagle3", "npu dense", {"kv_cache_dtype": "int8_per_token_head"}, marks=full),
        pytest.param("draft_model", "npu dense", {}, marks=full),
        pytest.param("dspark", "npu dense", {}, marks=full),
    ],
    ids=str,
)
def test_output_matches_an_engine_without_spec_decode(kind, family, options):
    with spec_decode_cluster(drafter := trained_drafter(kind, family), on_npus, **options) as ranks:
        tokens = list(map(tokens_of, greedy_and_seeded(ranks)))
        assert acceptance_rate(ranks) > 0.25
        assert_draft_logits_match(ranks, drafter)

        ranks.generate(PROMPTS[:1], [GREEDY])
        ranks.ask("record")
        ranks.generate(PROMPTS[:1], [GREEDY])
        steps, npu = ranks.ask("steps")[0], ranks.ask("emulated_npu")[0]
        # Each step replays the target model, and at least one pass of the drafter.
        assert npu.replays >= 2 * len(steps) - 2
        assert not any(work for graphs in ranks.ask("host_work") for work in graphs.values())
    assert tokens == baseline_tokens(drafter.model, on_npus, **options)


@full
def test_mtp_with_dp_and_ep():
    """Reductions round differently by step size, so the oracle replaces the baseline's tokens."""
    with spec_decode_cluster(
        drafter := trained_drafter("mtp", "npu deepseek"), on_npus, dp=2, ep=True
    ) as ranks:
        outputs = ranks.generate(PROMPTS[:1], [GREEDY], engines=[1])
        outputs += ranks.generate(PROMPTS, [GREEDY])
        assert acceptance_rate(ranks) > 0.25
        assert_draft_logits_match(ranks, drafter)
    assert_within_twice_its_own_error(
        outputs, Oracle(drafter.model), Oracle(drafter.model, DTYPES["A2"])
    )


def assert_replays_without_host_work(ranks):
    assert ranks.ask("emulated_npu")[0].replays > 0
    assert not any(work for graphs in ranks.ask("host_work") for work in graphs.values())


@pytest.mark.parametrize("kind", ["dflash2", pytest.param("dflash2 causal", marks=full)])
def test_dflash2_drafts_as_plain_torch_does(kind):
    with spec_decode_cluster(drafter := trained_drafter(kind, "npu dense", 60), on_npus) as ranks:
        outputs = ranks.generate(FEW_PROMPTS, [GREEDY])
        assert_replays_without_host_work(ranks)
        records = draft_records(ranks)
    errors = []
    for tokens, drafts, logits in records:
        # Rounding may swap the last of the candidates.
        expected = drafter.logits(tokens, drafts)
        shared = logits.isfinite() & expected.isfinite()
        assert logits.isfinite().sum() == DFlash2.TOP_K <= shared.sum() + 5
        errors.append((logits[shared].log_softmax(0) - expected[shared].log_softmax(0)).abs().max())
    assert sorted(errors)[len(errors) * 9 // 10] < BOUND
    assert_within_twice_its_own_error(
        outputs, Oracle(drafter.model), Oracle(drafter.model, DTYPES["A2"])
    )


def test_deepseek_v4s_dspark_drafts_as_plain_torch_does():
    options = {"kv_cache_memory_bytes": 32 << 20}
    with spec_decode_cluster(dspark := deepseek_v4_dspark(), on_npus, **options) as ranks:
        outputs = ranks.generate(FEW_PROMPTS, [GREEDY])
        # Random drafts would give 0.003.
        assert acceptance_rate(ranks) > 0.1
        assert_replays_without_host_work(ranks)
        assert_draft_logits_match(ranks, dspark)
    model = str(dspark.model)
    assert_within_twice_its_own_error(outputs, Oracle(model), Oracle(model, DTYPES["A2"]))


@pytest.mark.parametrize("kind", ["eagle3", pytest.param("dspark", marks=full)])
def test_drafting_stops_at_the_drafters_context(kind):
    drafter, changes = trained_drafter(kind, "npu dense"), {"max_model_len": 44}
    with spec_decode_cluster(drafter, on_npus, changes=changes) as ranks:
        outputs = ranks.generate(PROMPTS[2::3], [GREEDY])
        assert_replays_without_host_work(ranks)
        records = draft_records(ranks)
    assert 40 < max(len(tokens) + len(drafts) + 1 for tokens, drafts, _ in records) <= 44
    assert max(errors_of(records, drafter)) < BOUND
    assert_within_twice_its_own_error(
        outputs, Oracle(drafter.model), Oracle(drafter.model, DTYPES["A2"])
    )


@full
def test_dflash_with_a_sliding_window():
    with spec_decode_cluster(
        drafter := trained_drafter("dflash window", "npu dense", steps=10), on_npus
    ) as ranks:
        ranks.generate(PROMPTS, [GREEDY])
        assert_draft_logits_match(ranks, drafter)


@full
@pytest.mark.parametrize("recomputes", [True, False])
def test_ranks_whose_steps_fit_mc2_need_not_exchange_their_token_counts(recomputes):
    drafter = trained_drafter("mtp", "mc2 deepseek", steps=30)
    decode = {
        "dp": 2,
        "ep": True,
        "settings": FIXED_DRAFT_LENGTH | {"recompute_scheduler_enable": recomputes},
    }
    common = {
        "speculative_config": drafter.config,
        "chip": "A3",
        "start": on_npus,
        "policy": "fail",
    }
    with (
        transport_setup("tcp") as setup,
        pd_pair(drafter.model, setup, {}, decode, **common) as servers,
    ):
        ranks = servers.decode
        ranks.ask("record_draft_logits")
        outputs = servers.generate_concurrently(PROMPTS[1:], max_tokens=12)
        assert [x.num_cached_tokens for x in outputs] == [len(x) - 1 for x in PROMPTS[1:]]
        # A prompt that comes without its KV cache, while the other DP rank is idle.
        ranks.ask("record")
        outputs += ranks.generate([PROMPTS[-1][::-1]], engines=[1])
        assert_draft_logits_match(ranks, drafter)
        facts, (idle, busy) = ranks.ask("facts"), ranks.ask("steps")
    assert_within_twice_its_own_error(
        outputs, Oracle(drafter.model), Oracle(drafter.model, DTYPES["A3"])
    )
    assert [x.syncs_num_tokens for x in facts] == [False] * 2
    assert {name for name, _, _ in idle + busy} == {"backbone by all-to-all"}
    assert max(n for *_, n in idle) < max(n for *_, n in busy)


@pytest.mark.parametrize("hierarchical", [True, False])
def test_hierarchical_mc2_always_exchanges_token_counts(tmp_path, hierarchical):
    settings = {"recompute_scheduler_enable": True, "enable_mc2_hierarchy_comm": hierarchical}
    config = EngineArgs(
        write_checkpoint(checkpoints.deepseek(), tmp_path),
        data_parallel_size=16,
        enable_expert_parallel=True,
        max_num_seqs=4,
        additional_config=settings,
        **TransportSetup({"transport": "tcp"}, {}).role("kv_consumer"),
    ).create_engine_config()
    assert may_skip_dp_token_sync(config, device_of(config)) != hierarchical
    assert (config.scheduler_config.max_num_batched_tokens == 4) != hierarchical
