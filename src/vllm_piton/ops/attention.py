"""Operators on one layer's cache, as `Device.view_pages` laid it out.

The references read keys and values as [blocks, block_size, heads, width].
"""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_piton.ops.operator import like_first, operator
from vllm_piton.ops.rotary import rotary


@operator(mutates=("key_cache", "value_cache"))
def write_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Stores each row at its slot, which is block * block_size + offset. Slot -1 stores nothing."""
    written = slots >= 0
    block_size = key_cache.shape[1]
    where = slots[written] // block_size, slots[written] % block_size
    key_cache[where] = key[written]
    value_cache[where] = value[written]


@operator(like_first, mutates=("key_cache", "value_cache"))
def rotary_write_cache(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
) -> Tensor:
    """`rotary`, then `write_cache`. Returns the turned query."""
    query, key = rotary.reference(query, key, positions, cos_sin, interleaved)
    write_cache.reference(key, value, key_cache, value_cache, slots)
    return query


@operator(mutates=("out", "log_sum_exp"))
def paged_attention(
    out: Tensor,
    log_sum_exp: Tensor | None,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
) -> None:
    """Causal attention of query [rows, heads, width], whose own keys are in the cache already.

    Request r owns the rows from query_starts[r] to query_starts[r + 1], which are the last of its
    seq_lens[r] tokens. Both are on the host, and may go on past the request that owns the last row.
    A query sees `window` keys, its own included. A window or soft cap of 0 is none. A head's sink
    is the score of one more key, whose value is zero.
    """
    group = query.shape[1] // key_cache.shape[2]
    for request, (start, end) in enumerate(pairwise(query_starts.tolist())):
        if start == len(query):
            break
        length = int(seq_lens[request])
        first_query = length - (end - start)
        seen = torch.arange(max(0, first_query + 1 - window) if window else 0, length)
        where = block_table[request][seen // key_cache.shape[1]], seen % key_cache.shape[1]
        keys = key_cache[where].float().repeat_interleave(group, dim=1)
        values = value_cache[where].float().repeat_interleave(group, dim=1)
        distance = (torch.arange(first_query, length)[:, None] - seen).to(query.device)

        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes.float()[:, None, None] * distance
        scores = scores.masked_fill((distance < 0) | (distance >= (window or length)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.float()[:, None, None])

        out[start:end] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)
        if log_sum_exp is not None:
            log_sum_exp[start:end] = total[..., 0].T
