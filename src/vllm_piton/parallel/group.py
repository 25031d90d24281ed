"""A process group's device collectives (all-reduce, all-gather, reduce-scatter, all-to-all)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from vllm_piton import ops


@dataclass(frozen=True)
class Group:
    """One rank's handle on a process group, with collectives on [num_tokens, hidden_size].

    Tokens are sharded round-robin: token i belongs to rank i % size. `name` is the group's name in
    torch.distributed. A group of one rank makes no collective call.
    """

    rank: int = 0
    size: int = 1
    name: str = ""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of `x` over all ranks."""
        return x if self.size == 1 else ops.all_reduce(x, self.name)

    def all_gather_tokens(self, x: Tensor) -> Tensor:
        """All-gather [n, hidden_size] into [n * size, hidden_size], with the ranks interleaved."""
        return x if self.size == 1 else ops.all_gather(x, self.size, self.name).flatten(0, 1)

    def all_gather_columns(self, x: Tensor) -> Tensor:
        """All-gather [num_tokens, n] into [num_tokens, size * n], in rank order."""
        return x if self.size == 1 else ops.all_gather(x, self.size, self.name).flatten(1)

    def reduce_scatter_tokens(self, x: Tensor) -> Tensor:
        """Sum [n * size, hidden_size] over all ranks, and return this rank's n tokens."""
        return x if self.size == 1 else ops.reduce_scatter(self._by_rank(x), self.name)

    def to_token_shards(self, x: Tensor) -> Tensor:
        """All-to-all from a column shard [n * size, m] to a token shard [n, size * m]."""
        return x if self.size == 1 else ops.all_to_all(self._by_rank(x), self.name).flatten(1)

    def to_column_shards(self, x: Tensor) -> Tensor:
        """All-to-all from a token shard [n, size * m] to a column shard [n * size, m]."""
        parts = x.unflatten(1, (self.size, -1))
        return x if self.size == 1 else ops.all_to_all(parts, self.name).flatten(0, 1)

    def local_tokens(self, x: Tensor) -> Tensor:
        """Return a view of this rank's tokens of a tensor that is replicated on all ranks."""
        return self._by_rank(x)[:, self.rank]

    def scatter_into_zeros(self, x: Tensor) -> Tensor:
        """Place this rank's tokens in [n * size, hidden_size], with zeros for the other tokens.

        An `all_reduce` of the result then yields the tokens of all ranks.
        """
        hidden_size = x.shape[1]
        padding = self.rank * hidden_size, (self.size - 1 - self.rank) * hidden_size
        return x if self.size == 1 else functional.pad(x, padding).view(-1, hidden_size)

    def _by_rank(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, self.size))
