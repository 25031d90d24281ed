"""A drafter with a shorter context than its target stops drafting there, and the target goes on."""

import json
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm import EngineArgs

from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.drafters.checks import (
    DRAFTED,
    GREEDY,
    PROMPTS,
    assert_matches_baseline,
    baseline_tokens,
    draft_records,
    drafter_errors,
    errors_of,
    spec_decode_cluster,
)
from tests.support.drafters.networks import NUM_DRAFTS, THETA
from tests.support.drafters.training import target_checkpoint, trained_drafter
from tests.support.engines import SMALL, tokens_of
from tests.support.families import checkpoint
from tests.support.oracle import FLOAT32_BOUND, Oracle

full = pytest.mark.full
# Two of `PROMPTS` stay below it, one crosses it in decode, and the others in a prefill chunk.
CONTEXT = 44
YARN = {
    "rope_type": "yarn",
    "rope_theta": THETA,
    "factor": 2.0,
    "original_max_position_embeddings": CONTEXT // 2,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": THETA, "factor": 1.0}


def with_short_context(trained, folder, **changes):
    """Return the drafter with a config.json of `CONTEXT` positions. MTP has none of its own."""
    if "model" not in trained.config:
        return trained._replace(config=trained.config | {"max_model_len": CONTEXT})
    file = shutil.copytree(trained.config["model"], folder / "drafter") / "config.json"
    changes["max_position_embeddings"] = CONTEXT
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return trained._replace(config=trained.config | {"model": str(file.parent)})


def assert_drafts_only_within_context(ranks, drafter, family):
    assert_matches_baseline(ranks, family)
    # Its prefix is cached by a request that never drafted.
    (output,) = ranks.generate([PROMPTS[-1][:35]], [GREEDY])
    assert output.num_cached_tokens
    records = draft_records(ranks)
    lengths = [len(tokens) + len(drafts) + 1 for tokens, drafts, _ in records]
    assert CONTEXT - NUM_DRAFTS <= max(lengths) <= CONTEXT
    assert max(errors_of(records, drafter)) < FLOAT32_BOUND


@pytest.mark.parametrize(
    ("kind", "family", "changes", "options"),
    [
        ("draft_model", "dense", {}, {}),
        pytest.param("eagle", "dense", {}, {}, marks=full),
        pytest.param("eagle3", "dense", {}, {}, marks=full),
        pytest.param("mtp", "deepseek", {}, {}, marks=full),
        pytest.param("dflash2", "dense", {}, {}, marks=full),
        pytest.param("dspark", "dense", {}, {"tp": 2}, marks=full),
        # vLLM's table for this RoPE cannot be made longer.
        pytest.param("dspark", "dense", {"rope_parameters": DYNAMIC}, {}, marks=full),
    ],
    ids=str,
)
def test_drafting_stops_at_the_drafters_context(tmp_path, kind, family, changes, options):
    drafter = with_short_context(trained_drafter(kind, family), tmp_path, **changes)
    with spec_decode_cluster(drafter, **options) as ranks:
        assert_drafts_only_within_context(ranks, drafter, family)
        (work, *_) = ranks.ask("host_work")
    assert not any(nodes for name, nodes in work.items() if kind != "mtp" or "model's" in name)


@full
@pytest.mark.parametrize("kind", ["draft_model", "eagle3"])
def test_a_drafter_with_rope_can_be_told_to_draft_beyond_its_context(tmp_path, kind):
    drafter = with_short_context(trained_drafter(kind, "dense"), tmp_path)
    environment, changes = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}, {"max_model_len": 120}
    with spec_decode_cluster(drafter, changes=changes, environment=environment) as ranks:
        ranks.generate(PROMPTS[-2:], [GREEDY])
        records = draft_records(ranks)
    assert 110 < max(len(tokens) for tokens, _, _ in records) < 120
    assert max(errors_of(records, drafter)) < FLOAT32_BOUND


@full
def test_a_draft_model_with_a_backlog_catches_up_on_a_longer_requests_prefix(tmp_path):
    drafter = with_short_context(trained_drafter("draft_model", "dense"), tmp_path)
    with spec_decode_cluster(drafter, settings={}) as ranks:
        ranks.ask("slow_down", 0.03)
        assert_drafts_only_within_context(ranks, drafter, "dense")


@full
def test_learned_positions_are_never_read_beyond_their_table(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=VOCAB_SIZE, n_positions=CONTEXT, n_embd=64, n_layer=1, n_head=2
    )
    oracle = Oracle(folder := write_checkpoint(config, tmp_path))
    drafter = SimpleNamespace(
        model=target_checkpoint("dense"),
        config={"method": "draft_model", "model": folder, "num_speculative_tokens": NUM_DRAFTS},
        logits=torch.no_grad()(lambda tokens, drafts: oracle.logits(tokens + drafts)[-1]),
    )
    with spec_decode_cluster(drafter) as ranks:
        assert_drafts_only_within_context(ranks, drafter, "dense")


@full
@pytest.mark.parametrize("kind", ["mtp", "moe"])
def test_a_dp_rank_beyond_the_context_still_joins_the_drafters_collectives(tmp_path, kind):
    drafter = with_short_context(trained_drafter(kind, "deepseek"), tmp_path)
    expected = baseline_tokens(target_checkpoint("deepseek"))[0]
    with spec_decode_cluster(drafter, dp=2, ep=True) as ranks:
        assert tokens_of(ranks.generate(PROMPTS[-2:], [GREEDY])) == expected[-2:]
        assert not ranks.metric(DRAFTED)
        outputs = ranks.generate([PROMPTS[0], PROMPTS[-1]], [GREEDY])
        assert max(drafter_errors(ranks, drafter)) < FLOAT32_BOUND
    assert tokens_of(outputs) == [expected[0], expected[-1]]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("draft_model", {}), pytest.param("eagle3", {"rope_parameters": YARN}, marks=full)],
    ids=str,
)
def test_the_targets_length_survives_each_validation_of_the_config(tmp_path, kind, changes):
    """vLLM lowers the length at each validation, and an engine core validates its copy again."""
    drafter = with_short_context(trained_drafter(kind, "dense"), tmp_path, **changes)
    arguments = EngineArgs(drafter.model, speculative_config=drafter.config, **SMALL)
    config = pickle.loads(pickle.dumps(arguments.create_engine_config()))
    config.__post_init__()
    assert config.model_config.max_model_len == SMALL["max_model_len"]
    assert config.speculative_config.draft_model_config.max_model_len == CONTEXT


@full
def test_a_hybrid_target_without_prefix_caching_keeps_its_length(tmp_path):
    drafter = with_short_context(trained_drafter("draft_model", "dense"), tmp_path)
    options = SMALL | {"speculative_config": drafter.config, "enable_prefix_caching": False}
    config = EngineArgs(str(checkpoint("qwen3_next")), **options).create_engine_config()
    lengths = config.model_config.max_model_len, config.cache_config.mamba_block_size
    assert lengths == (SMALL["max_model_len"],) * 2
