"""The draft length follows acceptance and cost."""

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
MOST = 8


def step_seconds(rows):
    """Bound by memory up to four rows, and by arithmetic from there."""
    return max(1 + 0.03 * rows, 0.28 * rows)


def simulate(pacer, chance, requests, round_cost, steps=1500, noise=0.0):
    """Tokens a second over plain decoding, with a drafter that is right by `chance`."""
    dice, tokens, seconds = random.Random(0), 0, 0.0
    batch = [Request("", array("i"), 0, 0, [], SamplingOptions(), 999) for _ in range(requests)]
    # Their prompts.
    pacer.costs.add(40 * requests, step_seconds(40 * requests))
    for _ in range(steps):
        rows = requests + sum(len(each.draft_state.proposals) for each in batch)
        results = []
        for own in (each.draft_state for each in batch):
            right = next((n for n in range(MOST) if dice.random() > chance), MOST)
            results.append((own, ([1] * right + [0] * MOST)[: min(right, len(own.proposals)) + 1]))
        pacer.costs.add(rows, step_seconds(rows) * (1 + noise * dice.expovariate(1)))
        pacer.observe(results)
        offers = [DraftCandidate(each, MOST) for each in batch]
        lengths = pacer.lengths(requests, offers, lambda depth, count: round_cost(count))
        for each in batch:
            each.draft_state.proposals = [1] * lengths.get(each, 0)
        rounds = (sum(n > depth for n in lengths.values()) for depth in range(MOST))
        seconds += step_seconds(rows) + sum(round_cost(count) for count in rounds if count)
        tokens += sum(len(new) for _, new in results)
    return tokens / seconds / (requests / step_seconds(requests))


def best_fixed(chance, requests, round_cost):
    def rate(length):
        tokens = sum(chance**depth for depth in range(length + 1))
        return tokens / (step_seconds(requests * (1 + length)) + length * round_cost(requests))

    return max(map(rate, range(MOST + 1))) / rate(0)


def small_model(rows):
    return 0.1 * step_seconds(rows)


@pytest.mark.parametrize("noise", [0, 0.15])
@pytest.mark.parametrize("requests", [1, 2, 16])
@pytest.mark.parametrize("chance", [0, 0.1, 0.4, 0.7, 0.95])
def test_it_comes_close_to_the_best_fixed_length(chance, requests, noise):
    speed = simulate(DraftLengthPolicy(), chance, requests, small_model, 400, noise)
    assert speed > max(0.96, 0.88 * best_fixed(chance, requests, small_model))


def test_it_starts_again_when_the_text_becomes_predictable():
    simulate(pacer := DraftLengthPolicy(), 0, 1, small_model)
    assert simulate(pacer, 0.9, 1, small_model, 300) > 0.85 * best_fixed(0.9, 1, small_model)


def test_one_disturbed_step_does_not_change_a_cost():
    costs = CostModel()
    for rows, seconds in (1, 1.0), (4, 1.2), (4, 9.0), (4, 1.2), (2, 7.0):
        costs.add(rows, seconds)
    assert [costs(rows) for rows in (1, 2, 4)] == [1.0, 1.2, 1.2]


@pytest.mark.parametrize("is_async", [True, pytest.param(False, marks=full)])
def test_an_engine_stops_drafting_when_it_does_not_pay_and_catches_up_when_it_does(is_async):
    own = trained_drafter("draft_model", "dense")
    with spec_decode_cluster(own, settings={}, async_scheduling=is_async) as ranks:

        def drafts_a_token():
            before = ranks.metric(DRAFTED)
            ranks.generate(PROMPTS[-1:], max_tokens=100)
            return (ranks.metric(DRAFTED) - before) / 100

        ranks.ask("slow_down_drafter", 0.01)
        assert drafts_a_token() < 0.2
        ranks.ask("slow_down_drafter", 0)
        ranks.ask("slow_down", 0.04)
        assert any(drafts_a_token() > 0.5 for _ in range(20))
        assert_matches_baseline(ranks, "dense")
        assert max(drafter_errors(ranks, own)) < FLOAT32_BOUND
