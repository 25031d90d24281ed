"""A layer on a group of its own: which shard of its weights a rank holds, and how rows get there.

Each form stands in for the tensor-parallel layer whole, with its reduction.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from vllm_piton.parallel.group import Group
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.settings import Settings

Move = Callable[[Tensor], Tensor]


class Regrouping(NamedTuple):
    shard: int
    shards: int
    before: tuple[Move, ...]
    after: tuple[Move, ...]
    # The ranks whose steps' rows the layer takes together, or those that share out its own.
    engines: Group = Group()
    sharers: Group = Group()


UNCUT = Regrouping(0, 1, (), ())


def through(moves: tuple[Move, ...], x: Tensor) -> Tensor:
    for move in moves:
        x = move(x)
    return x


class Regroupings(NamedTuple):
    """None leaves a kind of layer as vLLM has built it."""

    embedding: Regrouping | None
    head: Regrouping | None
    output_projection: Regrouping | None
    grouped_output: Regrouping | None
    mlp: Regrouping | None
    shared_experts: Regrouping | None


def regroupings_of(ranks: Ranks, settings: Settings) -> Regroupings:
    tensor, sizes, (data, *rest) = ranks.tensor, settings.finegrained_tp_config, ranks.place

    def across_engines(
        purpose: str, size: int, before: Callable[[Group], Move], after: Callable[[Group], Move]
    ) -> Regrouping:
        """Cuts the tensor-parallel shard again, among `size` data-parallel ranks."""
        own = ranks.group(purpose, (data // size, *rest)) if size > 1 else Group()
        last = tensor.gather_columns if purpose == "head" else tensor.all_reduce
        shard, shards = tensor.rank * own.size + own.rank, tensor.size * own.size
        return Regrouping(shard, shards, (before(own),), (after(own), last), engines=own)

    def by_rows(purpose: str, size: int) -> Regrouping:
        return across_engines(purpose, size, lambda g: g.gather_rows, lambda g: g.reduce_rows)

    def by_columns(purpose: str, size: int) -> Regrouping:
        return across_engines(purpose, size, lambda g: g.columns_to_rows, lambda g: g.reduce_rows)

    embedding = by_rows("embedding", sizes.embedding_tensor_parallel_size)
    head = across_engines(
        "head",
        sizes.lmhead_tensor_parallel_size,
        lambda g: g.gather_rows,
        lambda g: g.rows_to_columns,
    )
    mlp = by_rows("mlp", size) if (size := sizes.mlp_tensor_parallel_size) > 1 else None
    projection = None
    if (size := sizes.oproj_tensor_parallel_size) > 1:
        projection = by_columns("o_proj", size)
    elif size := settings.enable_flashcomm2_parallel_size:
        projection = _on_fewer_ranks(ranks, size)
    return Regroupings(
        embedding if embedding.shards > 1 else None,
        head if head.shards > 1 else None,
        projection,
        by_columns("o_proj", size) if (size := sizes.olora_tensor_parallel_size) > 1 else None,
        mlp,
        # The mixture's own reduction follows.
        Regrouping(0, 1, (tensor.own_rows,), (tensor.among_zeros,), sharers=tensor)
        if settings.enable_shared_expert_dp
        else None,
    )


def _on_fewer_ranks(ranks: Ranks, size: int) -> Regrouping:
    """Neighbours hold one larger shard, and share out its rows. Only `size` sums are added."""
    *group, rank = ranks.place
    shard, replica = divmod(rank, ranks.tensor.size // size)
    neighbours = ranks.group("o_proj_rows", (*group, shard))
    summing = ranks.group("o_proj", (*group, replica))
    after = summing.reduce_rows, ranks.tensor.gather_rows
    return Regrouping(shard, size, (neighbours.rows_to_columns,), after, sharers=neighbours)
