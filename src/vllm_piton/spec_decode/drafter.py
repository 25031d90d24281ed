"""The interface through which a proposer runs its drafter: a draft model, EAGLE head and so on."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from vllm_piton.batch.step import HiddenStates, SamplePoint, Step

# Samples a draft token for each sample point from logits `[num_points, vocab_size]`, with the same
# random noise that the target model will use at that position. A negative id means no token.
DraftSampler = Callable[[Tensor, Sequence[SamplePoint]], list[int]]


class Drafter(Protocol):
    """A neural drafter. One pass is a call of `run`, followed by a call of `logits`."""

    def num_passes(self, num_needed: int, max_passes: int) -> int:
        """Return how many passes to run: at least `num_needed`, and at most `max_passes`.

        DP ranks that share the drafter's collectives must all run the same number.
        """

    def run(self, step: Step, inputs: HiddenStates | None) -> HiddenStates:
        """Run the drafter's forward pass on a step's tokens, and on `inputs` for EAGLE and MTP.

        The result lies in a reused buffer, and is valid until the next call has read it.
        """

    def logits(self, hidden_states: HiddenStates) -> Tensor | None:
        """Return logits `[num_tokens, vocab_size]`, in the target's ids, for tokens of `run`.

        Returns None if no token is selected, and on a rank that does not sample.
        """
