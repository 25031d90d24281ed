"""Attention operators on one layer's paged KV cache: writes, MHA and GQA, and merging.

A kernel reads the KV cache in its device's layout. The references read keys and values as
[num_blocks, block_size, num_kv_heads, head_size].

An int8 KV cache has one of two kinds of scales. `token_scales` [num_blocks, block_size,
num_kv_heads, 2] map the largest magnitude of each key and each value to 127. `channel_scales` [2,
num_kv_heads, key head size + value head size] are static scales, then offsets.

A uint8 KV cache holds the bits of FP8 (E4M3) values. Its `token_scales` are the powers of two that
map the largest magnitude to [128, 256).
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from vllm_piton.ops.operator import like_first, operator
from vllm_piton.ops.rotary import rotary

_CACHE = ("key_cache", "value_cache", "token_scales")
_EXPONENT_BITS = 0x7F800000


def query_slices(num_tokens: int, query_start_loc: Tensor) -> list[slice]:
    """Return each request's slice of the step's tokens, up to the one that ends at `num_tokens`."""
    starts = query_start_loc.tolist()
    return [slice(*ends) for ends in pairwise(starts[: starts.index(num_tokens) + 1])]


def iter_requests(
    num_tokens: int, query_start_loc: Tensor, seq_lens: Tensor, block_table: Tensor
) -> Iterator[tuple[slice, int, Tensor]]:
    """Yield each request's slice of the step's tokens, sequence length and block table row."""
    for request, tokens in enumerate(query_slices(num_tokens, query_start_loc)):
        yield tokens, int(seq_lens[request]), block_table[request]


def read_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    blocks: Tensor,
    positions: Tensor,
) -> tuple[Tensor, ...]:
    """Return one request's keys and values at `positions`, dequantized to float32.

    `blocks` is the request's row of the block table. Each result is [len(positions), num_kv_heads,
    head_size].
    """
    where = blocks[positions // key_cache.shape[1]], positions % key_cache.shape[1]
    keys, values = (
        (x.view(torch.float8_e4m3fn) if x.dtype == torch.uint8 else x).float()
        for x in (key_cache[where], value_cache[where])
    )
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
    slot_mapping: Tensor,
) -> None:
    """Store key and value [num_tokens, num_kv_heads, head_size] in the KV cache.

    A token's slot is block * block_size + offset. The slot -1 stores nothing.
    """
    written = slot_mapping >= 0
    block_size = key_cache.shape[1]
    where = slot_mapping[written] // block_size, slot_mapping[written] % block_size
    first_channel = 0
    for index, (cache, source) in enumerate(((key_cache, key), (value_cache, value))):
        x = source[written].float()
        if token_scales is not None:
            peaks = x.abs().amax(-1, keepdim=True)
            scales = peaks / 127
            if cache.dtype == torch.uint8:
                scales = (peaks.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) / 128
            token_scales[..., index : index + 1][where] = scales
            x = x / scales.where(scales != 0, 1)
        elif channel_scales is not None:
            scales, offsets = channel_scales.narrow(-1, first_channel, x.shape[-1])
            x = x / scales + offsets
        if cache.dtype == torch.uint8:
            x = x.to(torch.float8_e4m3fn).view(torch.uint8)
        cache[where] = (x.round().clamp(-128, 127) if cache.dtype == torch.int8 else x).to(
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
    slot_mapping: Tensor,
) -> Tensor:
    """Fuse `rotary` (RoPE) with `write_kv_cache`, and return the rotated query.

    Query, key and value are [num_tokens, heads, head_size].
    """
    query, key = rotary.reference(query, key, positions, cos_sin, interleaved)
    write_kv_cache.reference(
        key, value, key_cache, value_cache, token_scales, channel_scales, slot_mapping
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
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    causal: bool,
) -> None:
    """Write the attention of query [num_tokens, num_heads, head_size] over the KV cache to `out`.

    Request r owns the tokens from query_start_loc[r] to query_start_loc[r + 1]. They attend to all
    of its seq_lens[r] tokens, or if `causal` are the last of them. Both tensors are on the host,
    and may go on past the request that owns the last token. A sequence length may be 0: the output
    is then zeros, and `log_sum_exp` [num_tokens, num_heads], if given, is minus infinity.

    Under a sliding `window` the queries are the last tokens too, and each attends to that many keys
    up to its own. A window or a soft cap of 0 is none. A head's sink is the score of one more key,
    whose value is zero.
    """
    group = query.shape[1] // key_cache.shape[2]
    cache = key_cache, value_cache, token_scales, channel_scales
    for tokens, seq_len, blocks in iter_requests(
        len(query), query_start_loc, seq_lens, block_table
    ):
        first_query = seq_len - len(query[tokens])
        key_positions = torch.arange(max(0, first_query + 1 - window) if window else 0, seq_len)
        keys, values = (
            x.repeat_interleave(group, dim=1) for x in read_kv_cache(*cache, blocks, key_positions)
        )
        distance = (torch.arange(first_query, seq_len)[:, None] - key_positions).to(query.device)

        scores = torch.einsum("qhd,khd->hqk", query[tokens].float(), keys) * scale
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes.float()[:, None, None] * distance
        masked = ((distance < 0) & causal) | (distance >= (window or seq_len))
        scores = scores.masked_fill(masked, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.float()[:, None, None])

        out[tokens] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)
        if log_sum_exp is not None:
            log_sum_exp[tokens] = total[..., 0].T


@operator(mutates=("out",))
def dense_attention(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_start_loc: Tensor,
    scale: float,
    window: int,
) -> None:
    """Write bidirectional attention within each request to `out`, without a KV cache.

    Query, key and value are [num_tokens, heads, head_size]. A token attends to the tokens of its
    request that are nearer than `window`, or to all of them if that is 0.
    """
    group = query.shape[1] // key.shape[1]
    for tokens in query_slices(len(query), query_start_loc):
        keys, values = (x[tokens].float().repeat_interleave(group, dim=1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[tokens].float(), keys) * scale
        positions = torch.arange(len(keys), device=query.device)
        far = (positions[:, None] - positions).abs() >= (window or len(keys))
        out[tokens] = torch.einsum(
            "hqk,khd->qhd", scores.masked_fill(far, -torch.inf).softmax(-1), values
        )


@operator(mutates=("out", "log_sum_exp"))
def merge_attention(
    out: Tensor, log_sum_exp: Tensor | None, partial_out: Tensor, partial_lse: Tensor
) -> None:
    """Merge attention over disjoint sets of keys into `out` [num_tokens, num_heads, head_size].

    `partial_out` is [num_tokens, num_parts, num_heads, head_size], and `partial_lse` [num_tokens,
    num_parts, num_heads] holds the parts' log-sum-exps.
    """
    total = partial_lse.logsumexp(1)
    weights = (partial_lse - total.clamp(min=torch.finfo(total.dtype).min)[:, None]).exp()
    out.copy_((partial_out * weights[..., None]).sum(1))
    if log_sum_exp is not None:
        log_sum_exp.copy_(total)


@operator()
def layer_written(key_cache: Tensor, layer: str) -> None:
    """Mark that this layer's KV cache is written, so that a KV connector may send it."""
