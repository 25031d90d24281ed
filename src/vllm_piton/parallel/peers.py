"""Agreements between ranks. They pass over gloo, so no device waits for them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

Value = TypeVar("Value")


@dataclass(frozen=True)
class Peers:
    # None for a rank that is alone.
    group: distributed.ProcessGroup | None = None

    def __bool__(self) -> bool:
        return self.group is not None

    def all_gather_object(self, value: Value) -> list[Value]:
        """Every rank's, in order."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.group.size()
        distributed.all_gather_object(values, value, self.group)
        return values

    def all_or_none(
        self, attempt: Callable[[], Value], undo: Callable[[Value], object] = lambda _: None
    ) -> Value:
        """Raises on every rank if it fails on any."""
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
        return sorted(set.intersection(*self.all_gather_object(set(values))))

    def broadcast(self, values: list[int]) -> list[int]:
        """The first rank's. The others give as many, of any value."""
        if self.group is None or not values:
            return values
        passed = torch.tensor(values)
        distributed.broadcast(passed, group=self.group, group_src=0)
        return passed.tolist()

    def all_reduce_max(self, *counts: int) -> list[int]:
        if self.group is None:
            return list(counts)
        largest = torch.tensor(counts, dtype=torch.int64)
        distributed.all_reduce(largest, distributed.ReduceOp.MAX, self.group)
        return largest.tolist()
