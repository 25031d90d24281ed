"""The operators of `ops.sparse`. Each row is its own request, so a graph holds for any step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.dsa_cache import DsaCache, as_contiguous_blocks, quantize_per_token

# A composition takes as many rows at a time as gather this many elements.
_MAX_GATHERED_ELEMENTS = 32 << 20
_INDEX_HEAD_SIZE, _MAX_TOP_K, _INDEX_HEADS = 128, 2048, (8, 16, 24, 32, 64)
_MLA_HEAD_SIZES, _MAX_HEADS = (512, 64), 128
_PER_TILE, _ABSORBED = 2, 2


def _token_chunks(rows: int, elements_of_one: int) -> Iterator[slice]:
    count = max(1, _MAX_GATHERED_ELEMENTS // elements_of_one)
    return (slice(first, first + count) for first in range(0, rows, count))


def _has_fused_block_size(keys: Tensor) -> bool:
    return keys.shape[1] % 16 == 0 and keys.shape[1] <= 1024


def _query_ends(lengths: Tensor) -> Tensor:
    return torch.arange(1, len(lengths) + 1, dtype=torch.int32, device=lengths.device)


def write_dsa_cache(key: Tensor, value: Tensor | None, *target: Any) -> None:
    *cache, slots = target
    DsaCache(*cache).write(slots, key[:, 0], None if value is None else value[:, 0])


def indexer_topk(
    chip: Chip,
    query: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    token_scales: Tensor | None,
    owners: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    top_k: int,
) -> Tensor:
    cache, table = DsaCache(key_cache, None, token_scales), block_table.index_select(0, owners)
    fits = (
        query.shape[2] == _INDEX_HEAD_SIZE
        and query.shape[1] <= _INDEX_HEADS[-1]
        and top_k <= _MAX_TOP_K
    )
    # Codes and their scales go by one table.
    fits = (
        fits
        and _has_fused_block_size(key_cache)
        and (token_scales is None or key_cache.is_contiguous())
    )
    best = _fused_topk if fits and chip.has("npu_lightning_indexer") else _composed_topk
    chosen = best(query, weights, cache, lengths, table, top_k)
    return chosen.masked_fill(torch.arange(top_k, device=query.device) >= lengths[:, None], -1)


def _fused_topk(
    query: Tensor, weights: Tensor, cache: DsaCache, lengths: Tensor, table: Tensor, top_k: int
) -> Tensor:
    padding = min(each for each in _INDEX_HEADS if each >= query.shape[1]) - query.shape[1]
    query = functional.pad(query, (0, 0, 0, padding)).contiguous()
    weights = functional.pad(weights.to(query.dtype), (0, padding)).contiguous()
    keys, table = as_contiguous_blocks(cache.keys, table)
    options = {
        "actual_seq_lengths_query": _query_ends(lengths),
        "actual_seq_lengths_key": lengths,
        "block_table": table,
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": top_k,
        "sparse_mode": 0,
    }
    if cache.scales is None:
        return torch_npu.npu_lightning_indexer(query, keys, weights, **options)[0][:, 0]
    codes, scales = quantize_per_token(query)
    factors = weights.half(), scales[..., 0].half(), cache.scales[..., 0]
    return torch_npu.npu_quant_lightning_indexer(codes, keys, *factors, 0, 0, **options)[:, 0]


def _composed_topk(
    query: Tensor, weights: Tensor, cache: DsaCache, lengths: Tensor, table: Tensor, top_k: int
) -> Tensor:
    every = torch.arange(max(top_k, table.shape[1] * cache.keys.shape[1]), device=query.device)
    width, chosen = query.shape[2], []
    for rows in _token_chunks(len(query), len(every) * width):
        keys = cache.read(table[rows], every.expand(len(table[rows]), -1), (width, 0), query.dtype)
        scores = (weights[rows, None].float() @ (query[rows].float() @ keys.mT).relu())[:, 0]
        chosen.append(
            scores.masked_fill(every >= lengths[rows, None], -torch.inf).topk(top_k).indices
        )
    return torch.cat(chosen).int()


class SparseCall(NamedTuple):
    """The arguments of `ops.dsa_attention`."""

    out: Tensor
    log_sum_exp: Tensor | None
    query: Tensor
    rotary_query: Tensor | None
    key_cache: Tensor
    value_cache: Tensor | None
    token_scales: Tensor | None
    owners: Tensor
    lengths: Tensor
    block_table: Tensor
    chosen: Tensor | None
    window: int
    rank: int
    size: int
    interleave: int
    scale: float
    sinks: Tensor | None

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.query.shape[2], 0 if self.rotary_query is None else self.rotary_query.shape[2]


def dsa_attention(chip: Chip, call: SparseCall) -> None:
    """The fused one gives no log-sum-exp over a paged cache."""
    table = call.block_table.index_select(0, call.owners)
    plain = (
        call.log_sum_exp is None
        and call.sinks is None
        and call.chosen is not None
        and call.size == 1
    )
    fits = (
        call.head_sizes == _MLA_HEAD_SIZES
        and call.query.shape[1] <= _MAX_HEADS
        and _has_fused_block_size(call.key_cache)
    )
    (_fused if plain and fits and chip.has("npu_sparse_flash_attention") else _composed)(
        call, table
    )


def _fused(call: SparseCall, table: Tensor) -> None:
    assert call.rotary_query is not None and call.chosen is not None
    keys, heads = call.key_cache, call.query.shape[1]
    padding = 0, 0, 0, (1 << (heads - 1).bit_length()) - heads
    query, rotary = (
        functional.pad(x, padding).contiguous() for x in (call.query, call.rotary_query)
    )
    given = keys, keys, call.chosen[:, None].contiguous(), call.scale
    options = {
        "block_table": table,
        "actual_seq_lengths_query": _query_ends(call.lengths),
        "actual_seq_lengths_kv": call.lengths,
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "attention_mode": _ABSORBED,
    }
    if keys.dtype == torch.int8:
        both = torch.cat((query, rotary), dim=-1)
        out = torch_npu.npu_kv_quant_sparse_flash_attention(
            both, *given, _PER_TILE, _PER_TILE, **options
        )
    else:
        rotaries = {"query_rope": rotary, "key_rope": call.value_cache}
        out, _, _ = torch_npu.npu_sparse_flash_attention(query, *given, **options | rotaries)
    call.out.copy_(out[:, :heads, : call.out.shape[2]])


def _composed(call: SparseCall, table: Tensor) -> None:
    cache = DsaCache(call.key_cache, call.value_cache, call.token_scales)
    lengths = call.lengths[:, None]
    count = call.window or table.shape[1] * call.key_cache.shape[1] * call.size
    seen = (
        lengths - 1 - torch.arange(count, device=table.device)
        if call.chosen is None
        else call.chosen
    )
    hidden = (seen < 0) | (seen // call.interleave % call.size != call.rank)
    held = seen // (call.interleave * call.size) * call.interleave + seen % call.interleave
    query = (
        call.query
        if call.rotary_query is None
        else torch.cat((call.query, call.rotary_query), dim=-1)
    )

    for rows in _token_chunks(len(query), seen.shape[1] * query.shape[2]):
        # What is not seen may be anything, and a weight of 0 does not cancel a NaN.
        keys = cache.read(table[rows], held[rows], call.head_sizes, query.dtype).masked_fill(
            hidden[rows, :, None], 0
        )
        scores = (query[rows].float() @ keys.mT * call.scale).masked_fill(
            hidden[rows, None], -torch.inf
        )
        total = scores.logsumexp(-1)
        total = total if call.sinks is None else torch.logaddexp(total, call.sinks.float())
        shares = (scores - total.clamp(min=torch.finfo(total.dtype).min)[..., None]).exp()
        call.out[rows] = shares @ keys[..., : call.head_sizes[0]]
        if call.log_sum_exp is not None:
            call.log_sum_exp[rows] = total


def compress(
    out: Tensor,
    key_cache: Tensor,
    owners: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    bias: Tensor,
) -> None:
    """It pools only as many rows as can end a run: one for each request and for each `ratio`."""
    (ratio, both), width, ends = bias.shape, out.shape[1], lengths % len(bias) == 0
    ending = ends.float().topk(min(len(out), len(out) // ratio + len(block_table))).indices
    back, pooled = torch.arange(-both // width * ratio, 0, device=out.device), torch.zeros_like(out)

    def halves(x: Tensor) -> Tensor:
        """Of each run, the half of the channels that it gives to this entry."""
        return torch.cat(
            [run[..., n * width :][..., :width] for n, run in enumerate(x.split(ratio, dim=1))],
            dim=1,
        )

    for part in _token_chunks(len(ending), 2 * both * len(back)):
        rows = ending[part]
        entries, table = lengths[rows][:, None] + back, block_table[owners[rows].long()]
        values, scores = (
            DsaCache(key_cache, None, None)
            .read(table, entries, (2 * both, 0), out.dtype)
            .chunk(2, dim=-1)
        )
        absent = (entries < 0)[..., None]
        scores = (scores + bias.repeat(both // width, 1)).masked_fill(absent, -torch.inf)
        pooled[rows] = (
            (halves(values.masked_fill(absent, 0)) * halves(scores).softmax(1)).sum(1).to(out.dtype)
        )
    out.copy_(pooled.masked_fill(~ends[:, None], 0))
