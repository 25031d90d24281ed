from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from vllm_piton.batch.column import Column
from vllm_piton.batch.step import Step
from vllm_piton.parallel.group import Group

Value = TypeVar("Value")


class Deal(NamedTuple):
    """How a step's rows are dealt out to the ranks that share them, if there are several."""

    step: Step
    # Of each rank, with padding.
    rows: int
    # Where each row of the step lies once the ranks' rows are gathered.
    places: Sequence[int] = ()
    ranks: Group = Group()

    def gathered(self, values: Sequence[Value], padding: Value) -> list[Value]:
        """From a value for each row of the step, one for each place."""
        if self.ranks.size == 1:
            return [*values, *[padding] * (self.rows - len(values))]
        placed = [padding] * (self.rows * self.ranks.size)
        for place, value in zip(self.places, values, strict=False):
            placed[place] = value
        return placed

    def own(self, values: Sequence[Value], padding: Value) -> list[Value]:
        return self.gathered(values, padding)[self.ranks.rank :: self.ranks.size]

    def positions(self) -> list[int]:
        return [position for span in self.step.spans for position in span.positions]

    def by_row(self, values: Sequence[Value]) -> list[Value]:
        """From a value for each request, one for each row of the step."""
        spans = zip(self.step.spans, values, strict=True)
        return [value for span, value in spans for _ in span.tokens]


class Feed(Protocol):
    """Its tensors never move, and each `fill` writes all that its step reads."""

    def fill(self, deal: Deal) -> None: ...

    def tensors(self) -> list[Tensor]: ...


def put(column: Column, values: Sequence[float]) -> None:
    column.write(values)
    column.send(len(values))
