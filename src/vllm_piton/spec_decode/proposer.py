"""The interface that every method of speculative decoding implements."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import HiddenStates, Step

# A number of draft tokens for each request.
DraftLengths = Mapping[Request, int]


class DraftCandidate(NamedTuple):
    """A request that a proposer can draft for, and for how many tokens."""

    request: Request
    max_num_drafts: int
    # The one-time cost before the first draft, such as catching up on the drafter's KV cache.
    setup_seconds: float = 0.0


def within_context(max_lengths: DraftLengths, max_model_len: int) -> DraftLengths:
    """Shorten or drop the drafts that would take a request beyond `max_model_len` tokens."""
    return {
        request: min(length, num_free)
        for request, length in max_lengths.items()
        if (num_free := max_model_len - len(request.tokens)) > 0
    }


class Proposer(Protocol):
    """Proposes draft tokens after each step, once the requests have their new tokens.

    It writes them to each request's `draft_state.proposals`, which the caller has emptied.
    """

    def candidates(self, step: Step, max_lengths: DraftLengths) -> Sequence[DraftCandidate]:
        """Return the requests that can get drafts, within `max_lengths`. Sampling rank only."""

    def pass_seconds(self, depth: int, num_reqs: int) -> float:
        """Estimate the time to add a draft token to `num_reqs` requests that have `depth` each."""

    def propose(self, step: Step, hidden_states: HiddenStates, lengths: DraftLengths) -> None:
        """Draft up to `lengths` tokens per request. `hidden_states` are the target's for `step`."""
