"""Host-side collectives for control data. They run over gloo, so no device stream waits on them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

Value = TypeVar("Value")


@dataclass(frozen=True)
class Peers:
    """A gloo process group for small Python values. False if this rank has no peers."""

    # None for a single rank, where every collective returns its input.
    group: distributed.ProcessGroup | None = None

    def __bool__(self) -> bool:
        return self.group is not None

    def all_gather_object(self, value: Value) -> list[Value]:
        """Return every rank's picklable `value`, in rank order."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.group.size()
        distributed.all_gather_object(values, value, self.group)
        return values

    def all_or_none(
        self, attempt: Callable[[], Value], undo: Callable[[Value], object] = lambda _: None
    ) -> Value:
        """Run `attempt` on every rank, and raise on all ranks if it raises on any.

        A rank where `attempt` succeeded first passes its result to `undo`.
        """
        try:
            result = attempt()
        except Exception as error:
            self.all_gather_object(str(error) or type(error).__name__)
            raise
        if cause := next(filter(None, self.all_gather_object("")), None):
            undo(result)
            raise RuntimeError(cause)
        return result

    def intersection(self, values: Iterable[int]) -> list[int]:
        """Return the values that every rank passed, sorted."""
        return sorted(set.intersection(*self.all_gather_object(set(values))))

    def broadcast(self, values: list[int]) -> list[int]:
        """Broadcast from rank 0. Other ranks pass a list of the same length."""
        if self.group is None or not values:
            return values
        buffer = torch.tensor(values)
        distributed.broadcast(buffer, group=self.group, group_src=0)
        return buffer.tolist()

    def all_reduce_max(self, *counts: int) -> list[int]:
        """Return the maximum of each count over all ranks. This also acts as a barrier."""
        if self.group is None:
            return list(counts)
        maxima = torch.tensor(counts, dtype=torch.int64)
        distributed.all_reduce(maxima, distributed.ReduceOp.MAX, self.group)
        return maxima.tolist()
