"""For layers that need all the rows of a step in their order, though ranks may share them out."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.attention_metadata.builder import Deal, put
from vllm_piton.batch.column import Column
from vllm_piton.batch.inputs import Room
from vllm_piton.parallel.group import Group


class Order(NamedTuple):
    # Each request's first row, on the host. A row of padding is a request too.
    query_starts: Tensor
    ranks: Group
    # Each row's place among the gathered ones, and which are this rank's own.
    places: Tensor
    own: Tensor

    def whole(self, x: Tensor) -> Tensor:
        """Each rank then runs all of the layer."""
        if self.ranks.size == 1:
            return x
        rows = torch.embedding(self.ranks.gather_rows(x.flatten(1)), self.places)
        return rows.unflatten(1, x.shape[1:])

    def share(self, x: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return x
        return torch.embedding(x.flatten(1), self.own).unflatten(1, x.shape[1:])


class OrderFeed:
    def __init__(self, room: Room, ranks: Group) -> None:
        self._ranks, rows = ranks, room.rows * ranks.size
        self._starts = Column("i", rows + 1)
        self._places = Column("q", rows, room.device)
        self._own = Column("q", room.rows, room.device)

    def fill(self, deal: Deal) -> None:
        real, whole = deal.step.rows, deal.rows * deal.ranks.size
        self._starts.write([*(span.first_row for span in deal.step.spans), *range(real, whole + 1)])
        if deal.ranks.size > 1:
            put(self._places, [*deal.places[:real], *[0] * (whole - real)])
            put(self._own, deal.own(range(real), 0))

    def view(self, rows: int) -> Order:
        places = self._places.tensor[: rows * self._ranks.size]
        return Order(self._starts.tensor, self._ranks, places, self._own.tensor[:rows])

    def tensors(self) -> list[Tensor]:
        return [each.tensor for each in (self._starts, self._places, self._own)]
