"""Which rank of the prefill engine sends what, however the two sides are spread."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.messages import KVSlice, RankInfo


def _holders(ranks: Sequence[RankInfo], layer: int, head: int) -> list[list[int]]:
    """For each shard of that head, the ranks that have a copy."""
    by_shard, is_whole = defaultdict(list), any(layer in each.whole for each in ranks)
    for rank, holding in enumerate(ranks):
        if (own := holding.heads.get(layer)) and own[0] <= head <= own[1]:
            by_shard[0 if is_whole else holding.shard[0]].append(rank)
    if len(by_shard) != (1 if is_whole else ranks[0].shard[1]):
        raise TransferError(f"the prefill server lacks key head {head} of layer {layer}")
    return list(by_shard.values())


def route_slices(
    wanted: Iterable[KVSlice], ranks: Sequence[RankInfo], turn: int
) -> dict[int, list[KVSlice]]:
    """By rank. Of several that have a copy, `turn` picks one."""
    sent: dict[int, list[KVSlice]] = defaultdict(list)
    for part in wanted:
        for head in part.heads:
            for copies in _holders(ranks, part.layer, head):
                own = sent[copies[turn % len(copies)]]
                if own and (own[-1].layer, own[-1].last_head) == (part.layer, head - 1):
                    own[-1] = replace(own[-1], last_head=head)
                else:
                    own.append(replace(part, first_head=head, last_head=head))
    return dict(sent)


def full_model_slices(ranks: Sequence[RankInfo], tokens: int) -> list[KVSlice]:
    last_heads: dict[int, int] = defaultdict(int)
    for layer, (_, last) in (each for holding in ranks for each in holding.heads.items()):
        last_heads[layer] = max(last, last_heads[layer])
    return [KVSlice(layer, 0, last, 0, tokens) for layer, last in sorted(last_heads.items())]
