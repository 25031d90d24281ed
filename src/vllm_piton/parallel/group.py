"""The collectives as the layers use them, on tensors of [rows, width]."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from vllm_piton import ops


@dataclass(frozen=True)
class Group:
    """Rows are dealt out like cards: row i is rank i % size's. A group of one makes no call."""

    rank: int = 0
    size: int = 1
    name: str = ""

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else ops.all_reduce(x, self.name)

    def gather_rows(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else ops.all_gather(x, self.size, self.name).flatten(0, 1)

    def gather_columns(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else ops.all_gather(x, self.size, self.name).flatten(1)

    def reduce_rows(self, x: Tensor) -> Tensor:
        """The sum over the ranks, of this rank's rows."""
        return x if self.size == 1 else ops.reduce_scatter(self._dealt(x), self.name)

    def rows_to_columns(self, x: Tensor) -> Tensor:
        """From own columns of all rows to all columns of own rows."""
        return x if self.size == 1 else ops.all_to_all(self._dealt(x), self.name).flatten(1)

    def columns_to_rows(self, x: Tensor) -> Tensor:
        """From all columns of own rows to own columns of all rows."""
        parts = x.unflatten(1, (self.size, -1))
        return x if self.size == 1 else ops.all_to_all(parts, self.name).flatten(0, 1)

    def own_rows(self, x: Tensor) -> Tensor:
        """Of rows that every rank has."""
        return self._dealt(x)[:, self.rank]

    def among_zeros(self, x: Tensor) -> Tensor:
        """Own rows in their places, so that `all_reduce` brings all ranks' together."""
        width = x.shape[1]
        sides = self.rank * width, (self.size - 1 - self.rank) * width
        return x if self.size == 1 else functional.pad(x, sides).view(-1, width)

    def _dealt(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, self.size))
