"""Each turn of a request with streamed input agrees with transformers on the whole text."""

import pytest
from vllm import SamplingParams
from vllm.sampling_params import RepetitionDetectionParams

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.engines import tokens_of
from tests.support.families import SSM_FAMILIES, checkpoint, oracle
from tests.support.oracle import FLOAT32_BOUND, Oracle

full = pytest.mark.full
PROMPTS = random_prompts(70, 9, 1, 40)
DRAFTING = {
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1},
    "settings": {"fixed_draft_length": True},
}


def greedy(**options):
    return SamplingParams(temperature=0, logprobs=2, ignore_eos=True, **options)


def worst_error(reference, turns, answers):
    """Return the largest logprob error of all turns. The next turn omits a turn's last token."""
    text, errors = [], []
    for (prompt, *_), answer in zip(turns, answers, strict=True):
        text += [*prompt, *(token for token, _ in answer[:-1])]
        expected = reference.logits(text).log_softmax(-1)[-len(answer) :]
        for row, (_, logprobs) in zip(expected, answer, strict=True):
            errors += (abs(float(row[token]) - entry.logprob) for token, entry in logprobs.items())
    return max(errors)


def assert_every_turn_agrees(ranks, reference):
    (plain,) = tokens_of(ranks.generate(PROMPTS[:1], max_tokens=4))
    stopping = greedy(max_tokens=20, stop_token_ids=plain[-1:])
    # A text of one token repeats itself, so that its drafts are accepted.
    repeating = {"allowed_token_ids": [7], "max_tokens": 10}
    trimmed = greedy(**repeating, repetition_detection=RepetitionDetectionParams(1, 1, 8))
    for first, is_early in ((stopping, False), (greedy(**repeating), True), (trimmed, False)):
        ends = first, greedy(max_tokens=3), greedy(**repeating), greedy(max_tokens=5)
        turns = [(prompt, end, is_early) for prompt, end in zip(PROMPTS, ends, strict=True)]
        answers = ranks.turns(*turns)
        assert len(answers[0]) < 10 or is_early
        assert worst_error(reference, turns, answers) < FLOAT32_BOUND


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_next", DRAFTING | {"enable_prefix_caching": True}),
        *(pytest.param(x, {}, marks=full) for x in (*SSM_FAMILIES, "deepseek_v32", "deepseek_v4")),
        *(pytest.param(x, DRAFTING, marks=full) for x in ("nemotron_h", "deepseek_v4")),
        pytest.param("qwen3_next", {"enable_prefix_caching": False}, marks=full),
        pytest.param("qwen3_next", DRAFTING | {"async_scheduling": False}, marks=full),
        pytest.param("qwen3_5", {"pp": 2}, marks=full),
    ],
    ids=str,
)
def test_an_ssm_state_never_includes_discarded_tokens(family, options):
    with cluster(checkpoint(family), trust_remote_code=True, **options) as ranks:
        assert_every_turn_agrees(ranks, oracle(family))
        if "speculative_config" in options:
            assert ranks.metric("spec_decode_num_accepted_tokens") > 0


@full
@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3"])
def test_the_kv_of_discarded_tokens_is_overwritten(tiny, family):
    with cluster(tiny(family), **DRAFTING) as ranks:
        assert_every_turn_agrees(ranks, Oracle(tiny(family)))
