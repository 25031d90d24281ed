"""Chooses the draft lengths that promise the most tokens a second."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_piton.batch.request import AcceptanceRate, DraftState, Request
from vllm_piton.spec_decode.costs import CostModel
from vllm_piton.spec_decode.proposer import DraftCandidate

# What is left of a tally after a step.
_REQUEST_MEMORY, _ENGINE_MEMORY = 0.98, 0.995
# The chance of a draft, until it has been seen.
_HOPE = 0.8
# The gain below which a plain step is the safer choice.
_MARGIN = 1.03
# The share of the time that goes into finding out whether drafts pay again.
_PROBING = 0.01
# A request's `max_tokens` is seldom reached, so no more steps than these repay a catch-up.
_HORIZON = 128

RoundSeconds = Callable[[int, int], float]


class _Bet(NamedTuple):
    """On a request's next draft."""

    chance: float  # That it is accepted, and so are all before it.
    chance_of_next: float
    offer: DraftCandidate


def _share_of_setup(offer: DraftCandidate) -> float:
    return offer.setup_seconds / min(offer.request.num_remaining_tokens / 2, _HORIZON)


class DraftLengthPolicy:
    def __init__(self) -> None:
        self.costs = CostModel()
        self._first, self._later = AcceptanceRate(), AcceptanceRate()
        self._plain_seconds = 0.0

    def observe(self, results: Sequence[tuple[DraftState, Sequence[int]]]) -> None:
        """Takes each request's new tokens. They also judge a guess that was never verified."""
        self._first.decay(_ENGINE_MEMORY)
        self._later.decay(_ENGINE_MEMORY)
        for own, tokens in results:
            own.first_acceptance.decay(_REQUEST_MEMORY)
            own.later_acceptance.decay(_REQUEST_MEMORY)
            for depth, (guess, token) in enumerate(zip(own.proposals, tokens, strict=False)):
                for tally in (
                    (own.later_acceptance, self._later)
                    if depth
                    else (own.first_acceptance, self._first)
                ):
                    tally.record(guess == token)

    def choose_lengths(
        self, requests: int, offers: Sequence[DraftCandidate], round_seconds: RoundSeconds
    ) -> dict[Request, int]:
        if not offers or not self.costs.is_fresh(requests):
            return {}
        lengths = self._best(requests, offers, round_seconds) or self._probe(
            requests, offers, round_seconds
        )
        self._plain_seconds = 0 if lengths else self._plain_seconds + self.costs(requests)
        return lengths

    def _probe(
        self, requests: int, offers: Sequence[DraftCandidate], round_seconds: RoundSeconds
    ) -> dict[Request, int]:
        offer = min(offers, key=lambda each: each.setup_seconds)
        checking = self.costs(requests + 1) - self.costs(requests)
        price = offer.setup_seconds + round_seconds(0, 1) + checking
        return {offer.request: 1} if price < _PROBING * self._plain_seconds else {}

    def _best(
        self, requests: int, offers: Sequence[DraftCandidate], round_seconds: RoundSeconds
    ) -> dict[Request, int]:
        """Deepens the drafts a round at a time, each for the best number of the best bets."""
        rows, tokens, spent = requests, float(requests), 0.0
        best_rate, best_depth = _MARGIN * tokens / self.costs(rows), 0
        bets, rounds = self._first_bets(offers), list[list[_Bet]]()
        while bets := sorted(bets, key=lambda bet: -bet.chance):
            depth, choices = len(rounds), []
            for count, bet in enumerate(bets, 1):
                tokens += bet.chance
                spent += 0 if depth else _share_of_setup(bet.offer)
                drafting = spent + round_seconds(depth, count)
                rate = tokens / (self.costs(rows + count) + drafting)
                choices.append((rate, count, tokens, drafting))
            rate, count, tokens, spent = max(choices)
            rows += count
            rounds.append(bets[:count])
            if rate > best_rate:
                best_rate, best_depth = rate, len(rounds)
            bets = [
                _Bet(a * b, b, own) for a, b, own in rounds[-1] if own.max_num_drafts > len(rounds)
            ]
        kept = enumerate(rounds[:best_depth], 1)
        return {bet.offer.request: length for length, own in kept for bet in own}

    def _first_bets(self, offers: Sequence[DraftCandidate]) -> list[_Bet]:
        first, later = self._first.estimate(_HOPE), self._later.estimate(_HOPE)
        tallies = ((offer.request.draft_state, offer) for offer in offers)
        return [
            _Bet(own.first_acceptance.estimate(first), own.later_acceptance.estimate(later), o)
            for own, o in tallies
        ]
