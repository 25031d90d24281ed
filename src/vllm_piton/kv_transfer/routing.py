"""Decides which producer rank sends which KV slice, for any TP, PP and CP sizes on either side."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.messages import KVSlice, RankInfo


def _replicas_by_shard(ranks: Sequence[RankInfo], layer: int, head: int) -> list[list[int]]:
    """Return, for each context-parallel shard of a KV head, the ranks that hold a copy."""
    by_shard = defaultdict(list)
    is_unsharded = any(layer in info.unsharded_layers for info in ranks)
    for rank, info in enumerate(ranks):
        if (heads := info.heads.get(layer)) and heads[0] <= head <= heads[1]:
            by_shard[0 if is_unsharded else info.shard[0]].append(rank)
    if len(by_shard) != (1 if is_unsharded else ranks[0].shard[1]):
        raise TransferError(f"the prefill server does not hold KV head {head} of layer {layer}")
    return list(by_shard.values())


def route_slices(
    slices: Iterable[KVSlice], ranks: Sequence[RankInfo], replica_index: int
) -> dict[int, list[KVSlice]]:
    """Split KV slices among the producer's `ranks`, and return what each rank must send.

    Where several ranks hold the same KV head, `replica_index`, modulo their number, picks one.
    """
    by_rank: dict[int, list[KVSlice]] = defaultdict(list)
    for part in slices:
        for head in part.heads:
            for replicas in _replicas_by_shard(ranks, part.layer, head):
                routed = by_rank[replicas[replica_index % len(replicas)]]
                if routed and (routed[-1].layer, routed[-1].last_head) == (part.layer, head - 1):
                    routed[-1] = replace(routed[-1], last_head=head)
                else:
                    routed.append(replace(part, first_head=head, last_head=head))
    return dict(by_rank)


def full_model_slices(ranks: Sequence[RankInfo], num_tokens: int) -> list[KVSlice]:
    """Return a KV slice per layer of the model, with all KV heads and the first `num_tokens`."""
    last_heads: dict[int, int] = defaultdict(int)
    for layer, (_, last) in (item for info in ranks for item in info.heads.items()):
        last_heads[layer] = max(last, last_heads[layer])
    return [KVSlice(layer, 0, last, 0, num_tokens) for layer, last in sorted(last_heads.items())]
