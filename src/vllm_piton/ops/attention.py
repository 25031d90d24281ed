"""Operators on one layer's cache, as `Device.kv_cache.allocate` laid it out.

The references read keys and values as [blocks, block_size, heads, width].

An int8 cache has one of two kinds of scales. `token_scales` [blocks, block_size, heads, 2] take the
largest magnitude of each key and value to 127. `channel_scales` [2, heads, key width + value width]
are fixed scales, then offsets.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from vllm_piton.ops.operator import like_first, operator
from vllm_piton.ops.rotary import rotary

_CACHE = ("key_cache", "value_cache", "token_scales")


def query_slices(rows: int, query_starts: Tensor) -> list[slice]:
    starts = query_starts.tolist()
    return [slice(*ends) for ends in pairwise(starts[: starts.index(rows) + 1])]


def iter_requests(
    rows: int, query_starts: Tensor, seq_lens: Tensor, block_table: Tensor
) -> Iterator[tuple[slice, int, Tensor]]:
    """Its rows, its length and its blocks."""
    for request, own in enumerate(query_slices(rows, query_starts)):
        yield own, int(seq_lens[request]), block_table[request]


def read_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    blocks: Tensor,
    positions: Tensor,
) -> tuple[Tensor, ...]:
    """Keys and values in float32."""
    where = blocks[positions // key_cache.shape[1]], positions % key_cache.shape[1]
    keys, values = key_cache[where].float(), value_cache[where].float()
    if token_scales is not None:
        return keys * token_scales[where][..., :1], values * token_scales[where][..., 1:]
    if channel_scales is None:
        return keys, values
    both = (torch.cat((keys, values), dim=-1) - channel_scales[1]) * channel_scales[0]
    return both.split((keys.shape[-1], values.shape[-1]), dim=-1)


@operator(mutates=_CACHE)
def write_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    slots: Tensor,
) -> None:
    """Stores each row at its slot, which is block * block_size + offset. Slot -1 stores nothing."""
    written = slots >= 0
    block_size = key_cache.shape[1]
    where = slots[written] // block_size, slots[written] % block_size
    first_channel = 0
    for index, (cache, given) in enumerate(((key_cache, key), (value_cache, value))):
        x = given[written].float()
        if token_scales is not None:
            scales = x.abs().amax(-1, keepdim=True) / 127
            token_scales[..., index : index + 1][where] = scales
            x = x / scales.where(scales != 0, 1)
        elif channel_scales is not None:
            scales, offsets = channel_scales.narrow(-1, first_channel, x.shape[-1])
            x = x / scales + offsets
        cache[where] = (x if cache.is_floating_point() else x.round().clamp(-128, 127)).to(
            cache.dtype
        )
        first_channel += x.shape[-1]


@operator(like_first, mutates=_CACHE)
def rope_write_kv_cache(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    slots: Tensor,
) -> Tensor:
    """`rotary`, then `write_kv_cache`. Returns the turned query."""
    query, key = rotary.reference(query, key, positions, cos_sin, interleaved)
    write_kv_cache.reference(
        key, value, key_cache, value_cache, token_scales, channel_scales, slots
    )
    return query


@operator(mutates=("out", "log_sum_exp"))
def paged_attention(
    out: Tensor,
    log_sum_exp: Tensor | None,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    query_starts: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    causal: bool,
) -> None:
    """Attention of query [rows, heads, width] to the cache.

    Request r owns the rows from query_starts[r] to query_starts[r + 1]. They see all its
    seq_lens[r] tokens, or if `causal` are the last of those. Both are on the host, and may go on
    past the request that owns the last row. With `log_sum_exp`, a request may have no tokens: it
    gets zeros, and minus infinity there.

    Under a `window` the rows are the last tokens too, and each sees so many keys up to its own. A
    window or soft cap of 0 is none. A head's sink is the score of one more key, with a zero value.
    """
    group = query.shape[1] // key_cache.shape[2]
    cache = key_cache, value_cache, token_scales, channel_scales
    for rows, length, blocks in iter_requests(len(query), query_starts, seq_lens, block_table):
        first_query = length - len(query[rows])
        seen = torch.arange(max(0, first_query + 1 - window) if window else 0, length)
        keys, values = (
            x.repeat_interleave(group, dim=1) for x in read_kv_cache(*cache, blocks, seen)
        )
        distance = (torch.arange(first_query, length)[:, None] - seen).to(query.device)

        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), keys) * scale
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes.float()[:, None, None] * distance
        hidden = ((distance < 0) & causal) | (distance >= (window or length))
        scores = scores.masked_fill(hidden, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.float()[:, None, None])

        out[rows] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)
        if log_sum_exp is not None:
            log_sum_exp[rows] = total[..., 0].T


@operator(mutates=("out",))
def dense_attention(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    scale: float,
    window: int,
) -> None:
    """Each request's rows see one another, or those nearer than `window`. It has no cache."""
    group = query.shape[1] // key.shape[1]
    for rows in query_slices(len(query), query_starts):
        keys, values = (x[rows].float().repeat_interleave(group, dim=1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), keys) * scale
        places = torch.arange(len(keys), device=query.device)
        far = (places[:, None] - places).abs() >= (window or len(keys))
        out[rows] = torch.einsum(
            "hqk,khd->qhd", scores.masked_fill(far, -torch.inf).softmax(-1), values
        )


@operator(mutates=("out", "log_sum_exp"))
def merge_attention(out: Tensor, log_sum_exp: Tensor | None, results: Tensor, sums: Tensor) -> None:
    """Attention over all keys, from `results` [rows, parts, heads, width] over a part of them each.

    `sums` [rows, parts, heads] are their log-sum-exps.
    """
    total = sums.logsumexp(1)
    weights = (sums - total.clamp(min=torch.finfo(total.dtype).min)[:, None]).exp()
    out.copy_((results * weights[..., None]).sum(1))
    if log_sum_exp is not None:
        log_sum_exp.copy_(total)


@operator()
def layer_written(key_cache: Tensor, layer: str) -> None:
    """Marks from when a layer's cache has this step's keys, which a prefill server then sends."""
