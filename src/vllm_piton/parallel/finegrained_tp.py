"""A layer on a group of its own: which shard of its weights a rank holds, and how rows get there.

Each form stands in for the tensor-parallel layer whole, with its reduction.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from vllm_piton.parallel.group import Group
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.settings import Settings

Reshard = Callable[[Tensor], Tensor]


class LayerTP(NamedTuple):
    tp_rank: int
    tp_size: int
    before: tuple[Reshard, ...]
    after: tuple[Reshard, ...]
    # The ranks whose steps' rows the layer takes together, or those that share out its own.
    dp_group: Group = Group()
    token_group: Group = Group()


UNSHARDED = LayerTP(0, 1, (), ())


def apply_reshards(moves: tuple[Reshard, ...], x: Tensor) -> Tensor:
    for move in moves:
        x = move(x)
    return x


class FinegrainedTP(NamedTuple):
    """None leaves a kind of layer as vLLM has built it."""

    embedding: LayerTP | None
    lm_head: LayerTP | None
    o_proj: LayerTP | None
    o_lora: LayerTP | None
    mlp: LayerTP | None
    shared_experts: LayerTP | None


def build_finegrained_tp(ranks: Ranks, settings: Settings) -> FinegrainedTP:
    tensor, sizes, (data, *rest) = ranks.tp_group, settings.finegrained_tp_config, ranks.coords

    def across_engines(
        purpose: str,
        size: int,
        before: Callable[[Group], Reshard],
        after: Callable[[Group], Reshard],
    ) -> LayerTP:
        """Cuts the tensor-parallel shard again, among `size` data-parallel ranks."""
        own = ranks.new_group(purpose, (data // size, *rest)) if size > 1 else Group()
        last = tensor.all_gather_columns if purpose == "head" else tensor.all_reduce
        shard, shards = tensor.rank * own.size + own.rank, tensor.size * own.size
        return LayerTP(shard, shards, (before(own),), (after(own), last), dp_group=own)

    def by_rows(purpose: str, size: int) -> LayerTP:
        return across_engines(
            purpose, size, lambda g: g.all_gather_tokens, lambda g: g.reduce_scatter_tokens
        )

    def by_columns(purpose: str, size: int) -> LayerTP:
        return across_engines(
            purpose, size, lambda g: g.to_column_shards, lambda g: g.reduce_scatter_tokens
        )

    embedding = by_rows("embedding", sizes.embedding_tensor_parallel_size)
    head = across_engines(
        "head",
        sizes.lmhead_tensor_parallel_size,
        lambda g: g.all_gather_tokens,
        lambda g: g.to_token_shards,
    )
    mlp = by_rows("mlp", size) if (size := sizes.mlp_tensor_parallel_size) > 1 else None
    projection = None
    if (size := sizes.oproj_tensor_parallel_size) > 1:
        projection = by_columns("o_proj", size)
    elif size := settings.enable_flashcomm2_parallel_size:
        projection = _flashcomm2_o_proj(ranks, size)
    return FinegrainedTP(
        embedding if embedding.tp_size > 1 else None,
        head if head.tp_size > 1 else None,
        projection,
        by_columns("o_proj", size) if (size := sizes.olora_tensor_parallel_size) > 1 else None,
        mlp,
        # The mixture's own reduction follows.
        LayerTP(0, 1, (tensor.local_tokens,), (tensor.scatter_into_zeros,), token_group=tensor)
        if settings.enable_shared_expert_dp
        else None,
    )


def _flashcomm2_o_proj(ranks: Ranks, size: int) -> LayerTP:
    """Neighbours hold one larger shard, and share out its rows. Only `size` sums are added."""
    *group, rank = ranks.coords
    shard, replica = divmod(rank, ranks.tp_group.size // size)
    neighbours = ranks.new_group("o_proj_rows", (*group, shard))
    summing = ranks.new_group("o_proj", (*group, replica))
    after = summing.reduce_scatter_tokens, ranks.tp_group.all_gather_tokens
    return LayerTP(shard, size, (neighbours.to_token_shards,), after, token_group=neighbours)
