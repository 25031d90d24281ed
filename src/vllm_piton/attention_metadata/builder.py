from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.batch.step import Step
from vllm_piton.parallel.group import Group

Value = TypeVar("Value")


class TokenLayout(NamedTuple):
    """How a step's rows are dealt out to the ranks that share them, if there are several."""

    step: Step
    # Of each rank, with padding.
    num_padded_tokens: int
    # Where each row of the step lies once the ranks' rows are gathered.
    gathered_indices: Sequence[int] = ()
    pcp_group: Group = Group()

    def to_gathered(self, values: Sequence[Value], padding: Value) -> list[Value]:
        """From a value for each row of the step, one for each place."""
        if self.pcp_group.size == 1:
            return [*values, *[padding] * (self.num_padded_tokens - len(values))]
        placed = [padding] * (self.num_padded_tokens * self.pcp_group.size)
        for place, value in zip(self.gathered_indices, values, strict=False):
            placed[place] = value
        return placed

    def to_local(self, values: Sequence[Value], padding: Value) -> list[Value]:
        return self.to_gathered(values, padding)[self.pcp_group.rank :: self.pcp_group.size]

    def positions(self) -> list[int]:
        return [position for span in self.step.spans for position in span.positions]

    def per_token(self, values: Sequence[Value]) -> list[Value]:
        """From a value for each request, one for each row of the step."""
        spans = zip(self.step.spans, values, strict=True)
        return [value for span, value in spans for _ in span.tokens]


class MetadataBuilder(Protocol):
    """Its tensors never move, and each `fill` writes all that its step reads."""

    def fill(self, deal: TokenLayout) -> None: ...

    def tensors(self) -> list[Tensor]: ...


def upload(column: StagingBuffer, values: Sequence[float]) -> None:
    column.write(values)
    column.copy_to_device(len(values))
