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

    def all_gather_tokens(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else ops.all_gather(x, self.size, self.name).flatten(0, 1)

    def all_gather_columns(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else ops.all_gather(x, self.size, self.name).flatten(1)

    def reduce_scatter_tokens(self, x: Tensor) -> Tensor:
        """The sum over the ranks, of this rank's rows."""
        return x if self.size == 1 else ops.reduce_scatter(self._by_rank(x), self.name)

    def to_token_shards(self, x: Tensor) -> Tensor:
        """From own columns of all rows to all columns of own rows."""
        return x if self.size == 1 else ops.all_to_all(self._by_rank(x), self.name).flatten(1)

    def to_column_shards(self, x: Tensor) -> Tensor:
        """From all columns of own rows to own columns of all rows."""
        parts = x.unflatten(1, (self.size, -1))
        return x if self.size == 1 else ops.all_to_all(parts, self.name).flatten(0, 1)

    def local_tokens(self, x: Tensor) -> Tensor:
        """Of rows that every rank has."""
        return self._by_rank(x)[:, self.rank]

    def scatter_into_zeros(self, x: Tensor) -> Tensor:
        """Own rows in their places, so that `all_reduce` brings all ranks' together."""
        width = x.shape[1]
        sides = self.rank * width, (self.size - 1 - self.rank) * width
        return x if self.size == 1 else functional.pad(x, sides).view(-1, width)

    def _by_rank(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, self.size))
