"""`Sampler` on hand-made logits: top-k, top-p, min-p, penalties, masks, failures and logprobs.

The operators run as their torch references, so there is no engine and no native kernel.
"""

import math
from array import array
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support.batches import make_request
from vllm_piton.batch.options import Penalties, ThinkingBudget
from vllm_piton.batch.step import Step
from vllm_piton.devices.cpu.copies import CpuCopies
from vllm_piton.ops import NO_TOKEN
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.sampling.sampler import Sampler
from vllm_piton.sampling.thinking import ThinkingMarkers

PROBS = [0.1, 0.4, 0.2, 0.3]
LOGPROBS = [math.log(p) for p in PROBS]


def sample(requests, logits=LOGPROBS, drafts=(), bitmasks=(), **settings):
    """Sample from the same `logits` at every sample point. Also returns the edited logits."""
    step = Step((request, 1, list(drafts)) for request in requests)
    edited = torch.tensor([logits] * len(step.sample_points), dtype=torch.float32)
    sampler = Sampler(SamplingTensors(len(edited)), CpuCopies(), **settings)
    return sampler.sample(edited, step, dict(bitmasks)).result(), edited


def seeded(count, **options):
    return [make_request([0], request_id=str(seed), seed=seed, **options) for seed in range(count)]


def test_temperature_zero_takes_the_first_highest_logit():
    assert sample([make_request([0])], [1, 3, 3, 2])[0].tokens == [1]


DISTRIBUTIONS = [
    ({}, PROBS),
    # Each probability is squared.
    ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
    ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
    # 0.4 + 0.3 is below 0.75, so a third token is needed.
    ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
    # Top-p applies to what top-k leaves: (0.4 + 0.3) / 0.9 is above 0.75.
    ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    # The limit is 0.3 * 0.4.
    ({"min_p": 0.3}, [0, 4 / 9, 2 / 9, 3 / 9]),
]


@pytest.mark.parametrize(("options", "probs"), DISTRIBUTIONS, ids=str)
def test_samples_follow_temperature_top_k_top_p_and_min_p(options, probs):
    counts = Counter(sample(seeded(4000, **{"temperature": 1} | options))[0].tokens)
    assert counts.keys() == {token for token, p in enumerate(probs) if p}
    # Four standard deviations.
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(probs, abs=0.032)


@pytest.mark.parametrize(("options", "probs"), DISTRIBUTIONS, ids=str)
def test_processed_logprobs_are_those_of_the_sampled_distribution(options, probs):
    options = {"temperature": 1, "num_logprobs": 0, "logprob_token_ids": (0, 1, 2, 3)} | options
    output, _ = sample(seeded(1, **options), returns_processed=True)
    assert output.logprobs.values[0, 1:].exp().tolist() == pytest.approx(probs, abs=1e-6)


def test_a_seeded_token_does_not_depend_on_the_batch():
    requests = seeded(30, temperature=1)
    alone = [sample([request])[0].tokens[0] for request in requests]
    assert len(set(alone)) > 1
    assert sample(requests[::-1])[0].tokens == alone[::-1]


def test_a_drafter_with_the_targets_logits_samples_the_targets_tokens():
    step = Step((request, 1, [1, 1]) for request in seeded(10, temperature=1))
    sampler, logits = Sampler(SamplingTensors(30), CpuCopies()), torch.tensor([LOGPROBS] * 30)
    drafts = sampler.sample_drafts(logits.clone(), step.sample_points)
    assert drafts == sampler.sample(logits, step, {}).result().tokens
    # The noise differs between the positions of one request.
    assert drafts[0::3] != drafts[1::3]


def test_penalties_count_the_prompt_the_output_and_the_earlier_drafts():
    penalties = Penalties(repetition=2, frequency=0.25, presence=0.5)
    penalized = make_request([0], [1, 1], penalties=penalties, prompt_token_set=array("i", [0]))
    plain = make_request([0], [1, 1], request_id="b")
    _, logits = sample([plain, penalized], [4, 8, -1, 3], drafts=[2])
    assert logits.tolist() == [[4, 8, -1, 3], [4, 8, -1, 3], [2, 3, -1, 3], [2, 3, -2.75, 3]]


def test_each_draft_position_uses_its_own_row_of_the_grammar_bitmask():
    bitmask = np.array([[0b0101], [0b1001]], np.int32)
    requests = [make_request([0]), make_request([0], request_id="b")]
    assert sample(requests, drafts=[2], bitmasks={"b": bitmask})[0].tokens == [1, 1, 2, 3]


def test_masked_tokens_are_not_sampled():
    assert sample([make_request([0])], masked_tokens=[1, 3])[0].tokens == [2]


def test_forced_tokens_replace_the_first_samples():
    request = make_request([0], [3], forced_tokens=(3, 0, 2))
    assert sample([request], drafts=[0, 2])[0].tokens == [0, 2, 1]


@pytest.mark.parametrize(
    ("output", "token"),
    [([1], 1), ([1, 1], 2), ([1, 1, 2], 3), ([1, 1, 2, 3], 1), ([3, 1, 1], 1)],
    ids=["within budget", "spent", "half forced", "ended by force", "ended naturally"],
)
def test_a_spent_thinking_budget_forces_the_end_marker(output, token):
    markers = ThinkingMarkers(start=[0], natural_end=[3], forced_end=[2, 3])
    request = make_request([0], output, thinking_budget=ThinkingBudget(2))
    assert sample([request], thinking=markers)[0].tokens == [token]


def test_a_request_whose_grammar_allows_nothing_fails_alone_as_a_client_error():
    stuck, other = make_request([0]), make_request([0], request_id="b")
    output, _ = sample([stuck, other], bitmasks={"a": np.zeros((1, 1), np.int32)})
    assert output.tokens == [NO_TOKEN, 1]
    assert output.failures.keys() == {"a"} and output.failures["a"].is_client_error


def test_nan_logits_fail_the_request_as_a_server_error():
    for bitmasks in ({}, {"a": np.full((1, 1), 0b1111, np.int32)}):
        output, _ = sample([make_request([0])], [0, math.nan, 0, 0], bitmasks=bitmasks)
        assert "NaN" in output.failures["a"].message and not output.failures["a"].is_client_error


def test_raw_logprobs_are_from_before_a_custom_processor():
    def ban_the_best(logits, step):
        logits[:, 1] = -torch.inf

    requests = [make_request([0], request_id="b"), make_request([0], num_logprobs=2)]
    output, _ = sample(requests, custom_processors=ban_the_best)
    assert output.tokens == [3, 3]
    token_ids, values, ranks = output.logprobs
    assert (token_ids.tolist(), ranks.tolist()) == ([[3, 1, 3]], [2])
    assert values[0].exp().tolist() == pytest.approx([0.3, 0.4, 0.3])


def test_logits_mode_reports_the_logits_unnormalized():
    output, _ = sample([make_request([0], num_logprobs=2)], [1, 5, 3, 2], returns_logits=True)
    assert output.logprobs.values.tolist() == [[5, 5, 3]]


def test_requests_with_different_logprobs_share_one_table():
    options = {"num_logprobs": 1}, {}, {"num_logprobs": 0, "logprob_token_ids": (0, 2, 0)}
    requests = [make_request([0], request_id=str(i), **x) for i, x in enumerate(options)]
    token_ids, values, ranks = sample(requests, [1, 5, 3, 2], returns_logits=True)[0].logprobs
    assert (token_ids[0, :2].tolist(), values[0, :2].tolist()) == ([1, 1], [5, 5])
    assert (token_ids[1].tolist(), values[1].tolist()) == ([1, 0, 2, 0], [5, 1, 3, 1])
    assert ranks.tolist() == [1, 1]
