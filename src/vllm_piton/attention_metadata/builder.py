"""The `MetadataBuilder` interface, and the `TokenLayout` that a builder is filled from."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from vllm_piton.batch.staging_buffer import StepInput
from vllm_piton.batch.step import Step
from vllm_piton.parallel.group import Group

Value = TypeVar("Value")


class TokenLayout(NamedTuple):
    """A step, with its padding and the split of its tokens over the PCP ranks.

    Tokens have three orders. *Step order* is request by request. *Gathered order* is the result of
    an all-gather over the prefill context parallel (PCP) group, where token i of rank r has the
    index `i * pcp_size + r`. *Local order* has this rank's tokens alone. Without PCP they agree.
    """

    step: Step
    # The number of tokens that each rank computes, padding included.
    num_padded_tokens: int
    # For each token in step order, its index in gathered order. Read only with PCP.
    gathered_indices: Sequence[int] = ()
    pcp_group: Group = Group()

    def to_gathered(self, values: Sequence[Value], padding: Value) -> list[Value]:
        """Reorder per-token values from step order to gathered order, and pad them."""
        if self.pcp_group.size == 1:
            return [*values, *[padding] * (self.num_padded_tokens - len(values))]
        gathered = [padding] * (self.num_padded_tokens * self.pcp_group.size)
        for index, value in zip(self.gathered_indices, values, strict=False):
            gathered[index] = value
        return gathered

    def to_local(self, values: Sequence[Value], padding: Value) -> list[Value]:
        """Select this rank's `num_padded_tokens` values from per-token values in step order."""
        return self.to_gathered(values, padding)[self.pcp_group.rank :: self.pcp_group.size]

    def positions(self) -> list[int]:
        """Return each token's position in its request, in step order and without padding."""
        return [position for span in self.step.spans for position in span.positions]

    def per_token(self, values: Sequence[Value]) -> list[Value]:
        """Repeat each request's value once for each token that the request has in the step."""
        spans = zip(self.step.spans, values, strict=True)
        return [value for span, value in spans for _ in span.tokens]


class MetadataBuilder(Protocol):
    """Owns input tensors at fixed addresses, so that a captured graph can read them each step."""

    def fill(self, layout: TokenLayout, /) -> None:
        """Write every element that the step's forward pass reads, padding included."""

    def inputs(self) -> list[StepInput]:
        """Return what `fill` writes. The caller uploads it, and a graph takes it as input."""
