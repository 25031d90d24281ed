"""Adaptive draft lengths for speculative decoding, from acceptance rates and measured latency."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_piton.batch.request import AcceptanceRate, DraftState, Request
from vllm_piton.spec_decode.costs import CostModel
from vllm_piton.spec_decode.proposer import DraftCandidate

# The factors by which the counts behind an acceptance rate decay at each step.
_REQUEST_DECAY, _ENGINE_DECAY = 0.98, 0.995
# The acceptance rate that is assumed before any has been observed.
_PRIOR_ACCEPTANCE = 0.8
# Below this expected speedup, a step without drafts is the safer choice.
_MIN_SPEEDUP = 1.03
# While drafting is off, the share of the time spent on testing whether it pays again.
_PROBE_SHARE = 0.01
# A catch-up is amortized over at most this many steps, since `max_tokens` is seldom reached.
_MAX_AMORTIZED_STEPS = 128

# As `Proposer.pass_seconds`.
PassSeconds = Callable[[int, int], float]


class _NextDraft(NamedTuple):
    """One more draft token that a request could get."""

    # The probability that it is accepted, along with all the drafts before it.
    probability: float
    # The acceptance rate of each draft after it.
    later_rate: float
    candidate: DraftCandidate


def _amortized_setup(candidate: DraftCandidate) -> float:
    num_steps = min(candidate.request.num_remaining_tokens / 2, _MAX_AMORTIZED_STEPS)
    return candidate.setup_seconds / num_steps


class DraftLengthPolicy:
    """Chooses each request's number of draft tokens, to maximize expected tokens per second."""

    def __init__(self) -> None:
        # Of the target model's steps.
        self.costs = CostModel()
        # The engine-wide acceptance rates of a first draft token, and of those after it.
        self._first, self._later = AcceptanceRate(), AcceptanceRate()
        self._seconds_without_drafts = 0.0

    def observe(self, results: Sequence[tuple[DraftState, Sequence[int]]]) -> None:
        """Update the acceptance rates from each request's draft state and its new tokens.

        A proposal that was never scheduled counts too, if a new token shows whether it was right.
        """
        self._first.decay(_ENGINE_DECAY)
        self._later.decay(_ENGINE_DECAY)
        for state, tokens in results:
            first, later = state.first_acceptance, state.later_acceptance
            first.decay(_REQUEST_DECAY)
            later.decay(_REQUEST_DECAY)
            for depth, (proposal, token) in enumerate(zip(state.proposals, tokens, strict=False)):
                for rate in (later, self._later) if depth else (first, self._first):
                    rate.record(proposal == token)
                if proposal != token:
                    break

    def expected_tokens(self, candidate: DraftCandidate) -> float:
        """Return how many of a candidate's drafts are expected to be accepted."""
        ((probability, later_rate, _),) = self._first_drafts([candidate])
        return probability * sum(later_rate**depth for depth in range(candidate.max_num_drafts))

    def choose_lengths(
        self, num_reqs: int, candidates: Sequence[DraftCandidate], pass_seconds: PassSeconds
    ) -> dict[Request, int]:
        """Return the draft length of each request that should draft, in a batch of `num_reqs`.

        None drafts until a step without drafts has recently been timed at this batch size.
        """
        if not candidates or not self.costs.is_fresh(num_reqs):
            return {}
        lengths = self._best_lengths(num_reqs, candidates, pass_seconds) or self._probe(
            num_reqs, candidates, pass_seconds
        )
        self._seconds_without_drafts = (
            0 if lengths else self._seconds_without_drafts + self.costs(num_reqs)
        )
        return lengths

    def _probe(
        self, num_reqs: int, candidates: Sequence[DraftCandidate], pass_seconds: PassSeconds
    ) -> dict[Request, int]:
        """Give the cheapest request one draft token, once enough time has passed without any."""
        cheapest = min(candidates, key=lambda candidate: candidate.setup_seconds)
        verify_seconds = self.costs(num_reqs + 1) - self.costs(num_reqs)
        cost = cheapest.setup_seconds + pass_seconds(0, 1) + verify_seconds
        return {cheapest.request: 1} if cost < _PROBE_SHARE * self._seconds_without_drafts else {}

    def _best_lengths(
        self, num_reqs: int, candidates: Sequence[DraftCandidate], pass_seconds: PassSeconds
    ) -> dict[Request, int]:
        """Search greedily by depth: each pass drafts for the best number of likeliest requests."""
        num_tokens, expected_tokens, seconds = num_reqs, float(num_reqs), 0.0
        best_rate, best_depth = _MIN_SPEEDUP * expected_tokens / self.costs(num_tokens), 0
        drafts, passes = self._first_drafts(candidates), list[list[_NextDraft]]()
        while drafts := sorted(drafts, key=lambda draft: -draft.probability):
            depth, choices = len(passes), []
            for count, draft in enumerate(drafts, 1):
                expected_tokens += draft.probability
                seconds += 0 if depth else _amortized_setup(draft.candidate)
                draft_seconds = seconds + pass_seconds(depth, count)
                rate = expected_tokens / (self.costs(num_tokens + count) + draft_seconds)
                choices.append((rate, count, expected_tokens, draft_seconds))
            rate, count, expected_tokens, seconds = max(choices)
            num_tokens += count
            passes.append(drafts[:count])
            if rate > best_rate:
                best_rate, best_depth = rate, len(passes)
            drafts = [
                _NextDraft(probability * later_rate, later_rate, candidate)
                for probability, later_rate, candidate in passes[-1]
                if candidate.max_num_drafts > len(passes)
            ]
        best_passes = enumerate(passes[:best_depth], 1)
        return {d.candidate.request: length for length, chosen in best_passes for d in chosen}

    def _first_drafts(self, candidates: Sequence[DraftCandidate]) -> list[_NextDraft]:
        # The engine's acceptance rates are the prior of each request's.
        first = self._first.estimate(_PRIOR_ACCEPTANCE)
        later = self._later.estimate(_PRIOR_ACCEPTANCE)
        pairs = ((candidate.request.draft_state, candidate) for candidate in candidates)
        return [
            _NextDraft(s.first_acceptance.estimate(first), s.later_acceptance.estimate(later), c)
            for s, c in pairs
        ]
