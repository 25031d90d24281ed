"""What every way of drafting looks like from outside."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import HiddenStates, Step

DraftLengths = Mapping[Request, int]


class DraftCandidate(NamedTuple):
    request: Request
    max_num_drafts: int
    # What it takes, once, before it can draft for this request.
    setup_seconds: float = 0.0


class Proposer(Protocol):
    """It is called after each step, once the requests have their new tokens.

    Its guesses go into each request's `drafting.guesses`, which it finds empty.
    """

    def offers(self, step: Step, wanted: DraftLengths) -> Sequence[DraftCandidate]:
        """How many of the wanted drafts it can make. Only the rank that samples asks."""

    def round_seconds(self, depth: int, requests: int) -> float:
        """What one more draft each takes, for requests that have `depth` already."""

    def propose(self, step: Step, states: HiddenStates, lengths: DraftLengths) -> None:
        """`states` are the target's, for the rows of the step."""
