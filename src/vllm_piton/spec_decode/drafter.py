"""A learned drafter as the proposers see it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from vllm_piton.batch.step import HiddenStates, SamplePoint, Step

# Draws a token from each row of logits, with the noise that the target will have there.
DraftSampler = Callable[[Tensor, Sequence[SamplePoint]], list[int]]


class Drafter(Protocol):
    """A round is one `run` and then one `logits`."""

    def num_passes(self, own: int, most: int) -> int:
        """How many to make, so that other engines find this rank in all their collectives."""

    def run(self, step: Step, given: HiddenStates | None) -> HiddenStates:
        """The result is valid until the next call has read it."""

    def logits(self, rows: Sequence[int]) -> Tensor | None:
        """Over the target's vocabulary. None without rows, and on a rank that does not sample."""
