"""The drafting phase of speculative decoding: choose the draft lengths, then run the proposer.

Verification is part of the next step: `Step.commit` accepts or rejects the draft tokens.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.parallel.peers import Peers
from vllm_piton.spec_decode.draft_length import DraftLengthPolicy
from vllm_piton.spec_decode.proposer import DraftLengths, Proposer


class StepOutcome(NamedTuple):
    """The tokens and the duration of a target model's step. Only the sampling rank has them."""

    # By request id.
    new_tokens: Mapping[str, Sequence[int]]
    seconds: float
    # How many draft tokens per request the scheduler will allow in the next step.
    max_num_drafts: int


class Speculator(NamedTuple):
    """Runs a proposer after each step, with draft lengths that all its ranks agree on."""

    proposer: Proposer
    # None with `fixed_draft_length`.
    length_policy: DraftLengthPolicy | None
    # The ranks that run the proposer. The first samples, and chooses the lengths for all.
    peers: Peers

    def after_step(
        self, step: Step, hidden_states: HiddenStates, outcome: StepOutcome | None
    ) -> None:
        """Set `draft_state.drafts` of each request that sampled in `step`, for its next step."""
        requests = [span.request for span in step.spans if span.sample_indices]
        if outcome and self.length_policy and requests:
            self.length_policy.costs.add(step.num_tokens, outcome.seconds)
            tokens = outcome.new_tokens
            self.length_policy.observe([(r.draft_state, tokens.get(r.id, ())) for r in requests])
        for request in requests:
            request.draft_state.proposals = []

        chosen = self._choose_lengths(step, requests, outcome.max_num_drafts) if outcome else {}
        lengths = self.peers.broadcast([chosen.get(request, 0) for request in requests])
        self.proposer.propose(
            step, hidden_states, {r: n for r, n in zip(requests, lengths, strict=True) if n}
        )
        for request, length in zip(requests, lengths, strict=True):
            request.draft_state.drafts = request.draft_state.proposals[:length]

    def _choose_lengths(
        self, step: Step, requests: Sequence[Request], max_num_drafts: int
    ) -> DraftLengths:
        # One token fewer, because the step that verifies the drafts adds a bonus token.
        limits = (
            (r, min(max_num_drafts, r.num_remaining_tokens - 1)) for r in requests if not r.failure
        )
        candidates = self.proposer.candidates(step, {r: n for r, n in limits if n > 0})
        if policy := self.length_policy:
            return policy.choose_lengths(len(requests), candidates, self.proposer.pass_seconds)
        return {candidate.request: candidate.max_num_drafts for candidate in candidates}
