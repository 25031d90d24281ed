"""What follows each step when an engine speculates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.parallel.peers import Peers
from vllm_piton.spec_decode.draft_length import DraftLengthPolicy
from vllm_piton.spec_decode.proposer import DraftLengths, Proposer


class StepOutcome(NamedTuple):
    """Of a step. Only the rank that samples knows it."""

    new_tokens: Mapping[str, Sequence[int]]
    seconds: float
    # The drafts that the scheduler will have room for.
    most: int


class Speculator(NamedTuple):
    proposer: Proposer
    # None if the length is fixed.
    pacer: DraftLengthPolicy | None
    # The ranks that run the proposer. The first samples, and decides for all.
    crew: Peers

    def after_step(self, step: Step, states: HiddenStates, outcome: StepOutcome | None) -> None:
        """Leaves each request that has drawn with the drafts for its next step."""
        requests = [span.request for span in step.spans if span.sample_indices]
        if outcome and self.pacer and requests:
            self.pacer.costs.add(step.num_tokens, outcome.seconds)
            made = outcome.new_tokens
            self.pacer.observe([(each.draft_state, made.get(each.id, ())) for each in requests])
        for request in requests:
            request.draft_state.proposals = []

        chosen = self._choose_lengths(step, requests, outcome.most) if outcome else {}
        told = self.crew.broadcast([chosen.get(each, 0) for each in requests])
        self.proposer.propose(
            step, states, {r: n for r, n in zip(requests, told, strict=True) if n}
        )
        for request, length in zip(requests, told, strict=True):
            request.draft_state.drafts = request.draft_state.proposals[:length]

    def _choose_lengths(self, step: Step, requests: Sequence[Request], most: int) -> DraftLengths:
        # The step that checks the drafts adds a token of its own.
        rooms = (
            (each, min(most, each.num_remaining_tokens - 1))
            for each in requests
            if not each.failure
        )
        offers = self.proposer.offers(step, {each: room for each, room in rooms if room > 0})
        if self.pacer:
            return self.pacer.choose_lengths(len(requests), offers, self.proposer.round_seconds)
        return {offer.request: offer.max_num_drafts for offer in offers}
