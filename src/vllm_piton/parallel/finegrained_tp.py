"""Fine-grained TP: layers that are sharded over a different group than the model's TP group.

This implements `finegrained_tp_config`, FlashComm2 and `enable_shared_expert_dp`. Each `LayerTP`
replaces all of a TP layer's communication, including its reduction.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from vllm_piton.parallel.group import Group
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.settings import Settings

# A collective or a slice that changes how hidden states are distributed over ranks.
Reshard = Callable[[Tensor], Tensor]


class LayerTP(NamedTuple):
    """A layer's weight shard on this rank, and the reshards to run `before` and `after` it."""

    tp_rank: int
    tp_size: int
    before: tuple[Reshard, ...]
    after: tuple[Reshard, ...]
    # The DP ranks whose tokens the layer processes together.
    dp_group: Group = Group()
    # The TP ranks that split this step's tokens between them.
    token_group: Group = Group()


UNSHARDED = LayerTP(0, 1, (), ())


def apply_reshards(reshards: tuple[Reshard, ...], x: Tensor) -> Tensor:
    """Apply `reshards` to `x` in order."""
    for reshard in reshards:
        x = reshard(x)
    return x


class FinegrainedTP(NamedTuple):
    """The `LayerTP` of each kind of layer. None keeps vLLM's ordinary TP for that kind."""

    embedding: LayerTP | None
    lm_head: LayerTP | None
    o_proj: LayerTP | None
    o_lora: LayerTP | None
    mlp: LayerTP | None
    shared_experts: LayerTP | None


def build_finegrained_tp(ranks: Ranks, settings: Settings) -> FinegrainedTP:
    """Create the process groups that `settings` ask for. All ranks must call this together."""
    tp_group, sizes, (dp_rank, *rest) = ranks.tp_group, settings.finegrained_tp_config, ranks.coords

    def across_dp(
        purpose: str,
        size: int,
        before: Callable[[Group], Reshard],
        after: Callable[[Group], Reshard],
    ) -> LayerTP:
        """Split the TP shard further, over `size` DP ranks."""
        dp_group = ranks.new_group(purpose, (dp_rank // size, *rest)) if size > 1 else Group()
        last = tp_group.all_gather_columns if purpose == "head" else tp_group.all_reduce
        tp_rank = tp_group.rank * dp_group.size + dp_group.rank
        tp_size = tp_group.size * dp_group.size
        return LayerTP(
            tp_rank, tp_size, (before(dp_group),), (after(dp_group), last), dp_group=dp_group
        )

    def by_all_gather(purpose: str, size: int) -> LayerTP:
        return across_dp(
            purpose, size, lambda g: g.all_gather_tokens, lambda g: g.reduce_scatter_tokens
        )

    def by_all_to_all(purpose: str, size: int) -> LayerTP:
        return across_dp(
            purpose, size, lambda g: g.to_column_shards, lambda g: g.reduce_scatter_tokens
        )

    embedding = by_all_gather("embedding", sizes.embedding_tensor_parallel_size)
    lm_head = across_dp(
        "head",
        sizes.lmhead_tensor_parallel_size,
        lambda g: g.all_gather_tokens,
        lambda g: g.to_token_shards,
    )
    mlp = by_all_gather("mlp", size) if (size := sizes.mlp_tensor_parallel_size) > 1 else None
    o_proj = None
    if (size := sizes.oproj_tensor_parallel_size) > 1:
        o_proj = by_all_to_all("o_proj", size)
    elif size := settings.enable_flashcomm2_parallel_size:
        o_proj = _flashcomm2_o_proj(ranks, size)
    return FinegrainedTP(
        embedding if embedding.tp_size > 1 else None,
        lm_head if lm_head.tp_size > 1 else None,
        o_proj,
        by_all_to_all("o_proj", size) if (size := sizes.olora_tensor_parallel_size) > 1 else None,
        mlp,
        # No reduction here: the MoE layer's all-reduce follows.
        LayerTP(
            0, 1, (tp_group.local_tokens,), (tp_group.scatter_into_zeros,), token_group=tp_group
        )
        if settings.enable_shared_expert_dp
        else None,
    )


def _flashcomm2_o_proj(ranks: Ranks, size: int) -> LayerTP:
    """Shard `o_proj` only `size` ways, so that only `size` partial sums are reduced.

    Adjacent TP ranks hold the same, larger shard, and split the tokens between them.
    """
    *group, rank = ranks.coords
    shard, replica = divmod(rank, ranks.tp_group.size // size)
    neighbours = ranks.new_group("o_proj_rows", (*group, shard))
    reducers = ranks.new_group("o_proj", (*group, replica))
    after = reducers.reduce_scatter_tokens, ranks.tp_group.all_gather_tokens
    return LayerTP(shard, size, (neighbours.to_token_shards,), after, token_group=neighbours)
