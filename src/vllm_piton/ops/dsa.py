"""Operators that pick entries from a cache of one head. Each row of a step looks by itself.

Row i has the first lengths[i] entries of the blocks in block_table[owners[i]]. The cache is as for
`ops.write_kv_cache`, but may have no values.
"""

import torch
from torch import Tensor

from vllm_piton.ops.attention import read_kv_cache, write_kv_cache
from vllm_piton.ops.operator import operator


def _or_none_wide(values: Tensor | None, keys: Tensor) -> Tensor:
    return keys[..., :0] if values is None else values


def _read(
    keys: Tensor, values: Tensor | None, scales: Tensor | None, blocks: Tensor, entries: Tensor
) -> Tensor:
    """Each entry's key and then its value, in float32."""
    both = read_kv_cache(keys, _or_none_wide(values, keys), scales, None, blocks, entries)
    return torch.cat(both, dim=-1)[:, 0]


@operator(mutates=("key_cache", "value_cache", "token_scales"))
def write_dsa_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    token_scales: Tensor | None,
    slots: Tensor,
) -> None:
    if value is None or value_cache is None:
        value, value_cache = key[..., :1], torch.empty_like(key_cache[..., :1])
    write_kv_cache.reference(key, value, key_cache, value_cache, token_scales, None, slots)


@operator(lambda query, *rest: query.new_empty((query.shape[0], rest[-1]), dtype=torch.int32))
def indexer_topk(
    query: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    token_scales: Tensor | None,
    owners: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    top_k: int,
) -> Tensor:
    """Each row's entries with the highest sum of weight * relu(query . key) over its heads.

    They come in any order, and are followed by -1 if there are fewer than `top_k`.
    """
    chosen = torch.full((len(query), top_k), -1, dtype=torch.int32, device=query.device)
    for row, length in enumerate(lengths.tolist()):
        keys = _read(key_cache, None, token_scales, block_table[owners[row]], torch.arange(length))
        scores = weights[row].float() @ (query[row].float() @ keys.T).relu()
        best = scores.argsort(descending=True, stable=True)[:top_k]
        chosen[row, : len(best)] = best.sort().values
    return chosen


@operator(mutates=("out", "log_sum_exp"))
def dsa_attention(
    out: Tensor,
    log_sum_exp: Tensor | None,
    query: Tensor,
    rotary_query: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    token_scales: Tensor | None,
    owners: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    chosen: Tensor | None,
    window: int,
    rank: int,
    size: int,
    interleave: int,
    scale: float,
    sinks: Tensor | None,
) -> None:
    """All heads attend to latents, whose keys go on with any rotary parts in `value_cache`.

    A row sees its `chosen` entries, or else its last `window`, or else all. Of `size` ranks, each
    has runs of `interleave` entries in turn, and sees only those. A row that sees none gets zeros,
    and minus infinity for its log-sum-exp. Sinks are as for `paged_attention`.
    """
    queries = query if rotary_query is None else torch.cat((query, rotary_query), dim=-1)
    for row, length in enumerate(lengths.tolist()):
        seen = torch.arange(max(0, length - window) if window else 0, length)
        if chosen is not None:
            seen = chosen[row][chosen[row] >= 0].cpu()
        seen = seen[seen // interleave % size == rank]
        held = seen // (interleave * size) * interleave + seen % interleave
        keys = _read(key_cache, value_cache, token_scales, block_table[owners[row]], held)
        scores = queries[row].float() @ keys.T * scale
        total = scores.logsumexp(-1)
        total = total if sinks is None else torch.logaddexp(total, sinks.float())
        out[row] = (scores - total[:, None]).exp() @ keys[:, : query.shape[-1]]
        if log_sum_exp is not None:
            log_sum_exp[row] = total


@operator(mutates=("out",))
def compress_kv(
    out: Tensor,
    key_cache: Tensor,
    owners: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    bias: Tensor,
) -> None:
    """Pools a run of as many entries as `bias` has rows, for each row that ends one. Others get 0.

    An entry is values, and then as many scores, to which the bias of its place in the run is added.
    Each channel has a softmax of its own. If the values are twice as wide as `out`, their first
    halves are pooled with the next run.
    """
    ratio, width = len(bias), out.shape[1]
    turns = bias.shape[1] // width
    out.zero_()
    for row, length in enumerate(lengths.tolist()):
        if length and length % ratio == 0:
            entries = torch.arange(max(0, length - turns * ratio), length)
            both = _read(key_cache, None, None, block_table[owners[row]], entries)
            values, scores = both.chunk(2, dim=1)
            own = torch.arange(len(entries)), (entries - length) // ratio
            values, scores = (
                x.view(-1, turns, width)[own] for x in (values, scores + bias[entries % ratio])
            )
            out[row] = (values * scores.softmax(0)).sum(0)
