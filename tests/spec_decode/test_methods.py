"""Every speculative method gives the baseline's output, and every drafter the right logits."""

from copy import deepcopy

import pytest
from safetensors.torch import save_file

from tests.support.checkpoints import VOCAB_SIZE, random_prompts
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
        ("dflash2", "dense"),
        pytest.param("draft_model", "dense", marks=full),
        pytest.param("eagle", "dense", marks=full),
        pytest.param("mtp", "deepseek", marks=full),
        pytest.param("dflash", "dense", marks=full),
        pytest.param("dflash causal", "dense", marks=full),
        pytest.param("dflash window", "dense", marks=full),
        pytest.param("dflash2 causal", "dense", marks=full),
        pytest.param("moe", "dense", marks=full),
        pytest.param("sliding", "dense", marks=full),
        pytest.param("draft_model", "windows", marks=full),
        pytest.param("draft_model", "deepseek", marks=full),
    ],
)
def test_a_drafter_replays_as_a_graph_and_drafts_well(kind, family):
    with spec_decode_cluster(drafter := trained_drafter(kind, family)) as ranks:
        assert_drafts_well(ranks, drafter, family)
        (work,) = ranks.ask("host_work")
    assert {
        "model's backbone",
        "model's lm_head",
        "drafter's backbone",
        "drafter's lm_head",
    } <= set(work)
    # vLLM's MTP code zeroes the first position with two torch operators.
    assert sum(map(len, work.values())) == (2 if kind == "mtp" else 0)


@full
@pytest.mark.parametrize("kind", ["draft_model", "eagle3", "dspark", "dflash2"])
def test_a_drafter_works_without_graphs_or_async_scheduling(kind):
    drafter = trained_drafter(kind, "dense")
    with spec_decode_cluster(drafter, enforce_eager=True, async_scheduling=False) as ranks:
        assert_drafts_well(ranks, drafter, "dense")


@full
def test_a_draft_model_works_on_the_transformers_backend():
    drafter = trained_drafter("draft_model", "dense")
    with spec_decode_cluster(drafter, model_impl="transformers") as ranks:
        assert_drafts_well(ranks, drafter, "dense")


@full
def test_dflash2_may_have_a_smaller_vocabulary_than_its_target(tmp_path):
    trained, size = trained_drafter("dflash2", "dense"), VOCAB_SIZE - 30
    smaller = deepcopy(trained.drafter)
    smaller.config.vocab_size = size
    for codebook in smaller.candidate_selector.parameters(recurse=False):
        codebook.data = codebook.data[:size].clone()
    smaller.config.save_pretrained(tmp_path)
    save_file(smaller.state_dict(), tmp_path / "model.safetensors")
    drafter = trained._replace(config=trained.config | {"model": str(tmp_path)}, drafter=smaller)
    with spec_decode_cluster(drafter) as ranks:
        assert_drafts_well(ranks, drafter, "dense")


def ngram_cluster(method, **changes):
    spec_config = {"method": method, "num_speculative_tokens": 4} | changes
    return cluster(
        target_checkpoint("dense"), speculative_config=spec_config, settings=FIXED_DRAFT_LENGTH
    )


@pytest.mark.parametrize("method", ["ngram", "ngram_gpu"])
@full
def test_ngram_drafts_from_the_prompt(method):
    with ngram_cluster(method, prompt_lookup_min=1, prompt_lookup_max=3) as ranks:
        assert_ngram_drafts_well(ranks)


def test_suffix_decoding_drafts_from_earlier_outputs():
    with ngram_cluster("suffix") as ranks:
        assert_matches_baseline(ranks, "dense")
        accepted, texts = [], []
        for _ in range(2):
            before = ranks.metric(ACCEPTED)
            texts += tokens_of(ranks.generate(random_prompts(5, seed=9), [SEEDED]))
            accepted.append(ranks.metric(ACCEPTED) - before)
    assert accepted[0] < 8 and accepted[1] > 14 and texts[0] == texts[1]
