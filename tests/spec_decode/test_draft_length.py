"""The adaptive draft length follows the acceptance rate and the measured cost."""

import random
from array import array

import pytest

from tests.support.drafters.checks import (
    DRAFTED,
    PROMPTS,
    assert_matches_baseline,
    drafter_errors,
    spec_decode_cluster,
)
from tests.support.drafters.training import trained_drafter
from tests.support.oracle import FLOAT32_BOUND
from vllm_piton.batch.options import SamplingOptions
from vllm_piton.batch.request import Request
from vllm_piton.spec_decode.costs import CostModel
from vllm_piton.spec_decode.draft_length import DraftLengthPolicy
from vllm_piton.spec_decode.proposer import DraftCandidate

full = pytest.mark.full
MAX_DRAFTS = 8


def step_seconds(num_tokens):
    """Model a step that is memory-bound up to four tokens, and compute-bound above."""
    return max(1 + 0.03 * num_tokens, 0.28 * num_tokens)


def simulate(policy, acceptance, num_reqs, pass_cost, steps=1500, noise=0.0):
    """Return the simulated speedup over plain decoding, at a given acceptance rate."""
    rng, tokens, seconds = random.Random(0), 0, 0.0
    batch = [Request("", array("i"), 0, 0, [], SamplingOptions(), 999) for _ in range(num_reqs)]
    # The prefill step.
    policy.costs.add(40 * num_reqs, step_seconds(40 * num_reqs))
    for _ in range(steps):
        num_tokens = num_reqs + sum(len(r.draft_state.proposals) for r in batch)
        results = []
        for state in (r.draft_state for r in batch):
            num_right = next(
                (n for n in range(MAX_DRAFTS) if rng.random() > acceptance), MAX_DRAFTS
            )
            results.append(
                (
                    state,
                    ([1] * num_right + [0] * MAX_DRAFTS)[
                        : min(num_right, len(state.proposals)) + 1
                    ],
                )
            )
        policy.costs.add(num_tokens, step_seconds(num_tokens) * (1 + noise * rng.expovariate(1)))
        policy.observe(results)
        candidates = [DraftCandidate(r, MAX_DRAFTS) for r in batch]
        lengths = policy.choose_lengths(num_reqs, candidates, lambda depth, count: pass_cost(count))
        for r in batch:
            r.draft_state.proposals = [1] * lengths.get(r, 0)
        passes = (sum(n > depth for n in lengths.values()) for depth in range(MAX_DRAFTS))
        seconds += step_seconds(num_tokens) + sum(pass_cost(count) for count in passes if count)
        tokens += sum(len(new) for _, new in results)
    return tokens / seconds / (num_reqs / step_seconds(num_reqs))


def best_fixed_speedup(acceptance, num_reqs, pass_cost):
    def rate(length):
        tokens = sum(acceptance**depth for depth in range(length + 1))
        return tokens / (step_seconds(num_reqs * (1 + length)) + length * pass_cost(num_reqs))

    return max(map(rate, range(MAX_DRAFTS + 1))) / rate(0)


def small_model(num_tokens):
    return 0.1 * step_seconds(num_tokens)


@pytest.mark.parametrize("noise", [0, 0.15])
@pytest.mark.parametrize("num_reqs", [1, 2, 16])
@pytest.mark.parametrize("acceptance", [0, 0.1, 0.4, 0.7, 0.95])
def test_the_policy_comes_close_to_the_best_fixed_length(acceptance, num_reqs, noise):
    speed = simulate(DraftLengthPolicy(), acceptance, num_reqs, small_model, 400, noise)
    assert speed > max(0.96, 0.88 * best_fixed_speedup(acceptance, num_reqs, small_model))


def test_drafting_resumes_when_the_acceptance_rate_rises():
    simulate(policy := DraftLengthPolicy(), 0, 1, small_model)
    assert simulate(policy, 0.9, 1, small_model, 300) > 0.85 * best_fixed_speedup(
        0.9, 1, small_model
    )


def test_one_slow_outlier_does_not_change_a_cost():
    costs = CostModel()
    for num_tokens, seconds in (1, 1.0), (4, 1.2), (4, 9.0), (4, 1.2), (2, 7.0):
        costs.add(num_tokens, seconds)
    assert [costs(num_tokens) for num_tokens in (1, 2, 4)] == [1.0, 1.2, 1.2]


@pytest.mark.parametrize("is_async", [True, pytest.param(False, marks=full)])
def test_an_engine_stops_drafting_when_it_does_not_pay_and_catches_up_when_it_does(is_async):
    drafter = trained_drafter("draft_model", "dense")
    with spec_decode_cluster(drafter, settings={}, async_scheduling=is_async) as ranks:

        def drafts_per_token():
            before = ranks.metric(DRAFTED)
            ranks.generate(PROMPTS[-1:], max_tokens=100)
            return (ranks.metric(DRAFTED) - before) / 100

        ranks.ask("slow_down_drafter", 0.01)
        assert drafts_per_token() < 0.2
        ranks.ask("slow_down_drafter", 0)
        ranks.ask("slow_down", 0.04)
        assert any(drafts_per_token() > 0.5 for _ in range(20))
        assert_matches_baseline(ranks, "dense")
        assert max(drafter_errors(ranks, drafter)) < FLOAT32_BOUND
