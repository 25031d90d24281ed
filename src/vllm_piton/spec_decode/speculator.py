"""What follows each step when an engine speculates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import States, Step
from vllm_piton.parallel.peers import Peers
from vllm_piton.spec_decode.pacing import Pacer
from vllm_piton.spec_decode.proposer import Lengths, Proposer


class Outcome(NamedTuple):
    """Of a step. Only the rank that samples knows it."""

    new_tokens: Mapping[str, Sequence[int]]
    seconds: float
    # The drafts that the scheduler will have room for.
    most: int


class Speculator(NamedTuple):
    proposer: Proposer
    # None if the length is fixed.
    pacer: Pacer | None
    # The ranks that run the proposer. The first samples, and decides for all.
    crew: Peers

    def after(self, step: Step, states: States, outcome: Outcome | None) -> None:
        """Leaves each request that has drawn with the drafts for its next step."""
        requests = [span.request for span in step.spans if span.draws]
        if outcome and self.pacer and requests:
            self.pacer.costs.add(step.rows, outcome.seconds)
            made = outcome.new_tokens
            self.pacer.observe([(each.drafting, made.get(each.id, ())) for each in requests])
        for request in requests:
            request.drafting.guesses = []

        chosen = self._choose(step, requests, outcome.most) if outcome else {}
        told = self.crew.told([chosen.get(each, 0) for each in requests])
        self.proposer.propose(
            step, states, {r: n for r, n in zip(requests, told, strict=True) if n}
        )
        for request, length in zip(requests, told, strict=True):
            request.drafting.drafts = request.drafting.guesses[:length]

    def _choose(self, step: Step, requests: Sequence[Request], most: int) -> Lengths:
        # The step that checks the drafts adds a token of its own.
        rooms = ((each, min(most, each.tokens_left - 1)) for each in requests if not each.failure)
        offers = self.proposer.offers(step, {each: room for each, room in rooms if room > 0})
        if self.pacer:
            return self.pacer.lengths(len(requests), offers, self.proposer.round_seconds)
        return {offer.request: offer.most for offer in offers}
