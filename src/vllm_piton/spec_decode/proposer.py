"""What every way of drafting looks like from outside."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import States, Step

Lengths = Mapping[Request, int]


class Offer(NamedTuple):
    request: Request
    most: int
    # What it takes, once, before it can draft for this request.
    setup_seconds: float = 0.0


class Proposer(Protocol):
    """It is called after each step, once the requests have their new tokens.

    Its guesses go into each request's `drafting.guesses`, which it finds empty.
    """

    def offers(self, step: Step, wanted: Lengths) -> Sequence[Offer]:
        """How many of the wanted drafts it can make. Only the rank that samples asks."""

    def round_seconds(self, depth: int, requests: int) -> float:
        """What one more draft each takes, for requests that have `depth` already."""

    def propose(self, step: Step, states: States, lengths: Lengths) -> None:
        """`states` are the target's, for the rows of the step."""
