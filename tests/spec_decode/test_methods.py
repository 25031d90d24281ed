"""Every method gives the plain text, and every learned drafter computes what it should."""

import pytest

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.drafters.checks import (
    ACCEPTED,
    FIXED_DRAFT_LENGTH,
    SEEDED,
    assert_drafts_well,
    assert_matches_baseline,
    assert_ngram_drafts_well,
    spec_decode_cluster,
)
from tests.support.drafters.training import target_checkpoint, trained_drafter
from tests.support.engines import tokens_of

full = pytest.mark.full


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("eagle3", "dense"),
        ("dspark", "dense"),
        pytest.param("draft_model", "dense", marks=full),
        pytest.param("eagle", "dense", marks=full),
        pytest.param("mtp", "deepseek", marks=full),
        pytest.param("dflash", "dense", marks=full),
        pytest.param("dflash causal", "dense", marks=full),
        pytest.param("dflash window", "dense", marks=full),
        pytest.param("mixture", "dense", marks=full),
        pytest.param("sliding", "dense", marks=full),
        pytest.param("draft_model", "windows", marks=full),
        pytest.param("draft_model", "deepseek", marks=full),
    ],
)
def test_a_learned_drafter_replays_and_drafts_well(kind, family):
    with spec_decode_cluster(own := trained_drafter(kind, family)) as ranks:
        assert_drafts_well(ranks, own, family)
        (work,) = ranks.ask("host_work")
    assert {"model's body", "model's head", "drafter's body", "drafter's head"} <= set(work)
    # vLLM's code for it blanks the first position with two of torch's operators.
    assert sum(map(len, work.values())) == (2 if kind == "mtp" else 0)


@full
@pytest.mark.parametrize("kind", ["draft_model", "eagle3", "dspark"])
def test_without_graphs_or_async_scheduling(kind):
    own = trained_drafter(kind, "dense")
    with spec_decode_cluster(own, enforce_eager=True, async_scheduling=False) as ranks:
        assert_drafts_well(ranks, own, "dense")


@full
def test_a_target_and_a_draft_model_of_the_transformers_back_end():
    own = trained_drafter("draft_model", "dense")
    with spec_decode_cluster(own, model_impl="transformers") as ranks:
        assert_drafts_well(ranks, own, "dense")


def looking_up(method, **changes):
    given = {"method": method, "num_speculative_tokens": 4} | changes
    return cluster(
        target_checkpoint("dense"), speculative_config=given, settings=FIXED_DRAFT_LENGTH
    )


@pytest.mark.parametrize("method", ["ngram", "ngram_gpu"])
@full
def test_ngram_finds_what_the_prompt_has(method):
    with looking_up(method, prompt_lookup_min=1, prompt_lookup_max=3) as ranks:
        assert_ngram_drafts_well(ranks)


def test_suffix_remembers_earlier_answers():
    with looking_up("suffix") as ranks:
        assert_matches_baseline(ranks, "dense")
        accepted, texts = [], []
        for _ in range(2):
            before = ranks.metric(ACCEPTED)
            texts += tokens_of(ranks.generate(random_prompts(5, seed=9), [SEEDED]))
            accepted.append(ranks.metric(ACCEPTED) - before)
    assert accepted[0] < 8 and accepted[1] > 14 and texts[0] == texts[1]
