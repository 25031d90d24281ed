"""DSA (DeepSeek sparse attention) on Ascend: the indexer, top-k attention and KV compression.

Each token is treated as a request of its own, so one ACL graph is valid for any step.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.dsa_cache import DsaCache, as_contiguous_blocks, quantize_per_token
from vllm_piton.devices.ascend.elementwise import floor_divide
from vllm_piton.devices.ascend.per_step import PerStep

# The paths composed from plain operators take tokens in chunks that gather this many elements.
_MAX_GATHERED_ELEMENTS = 32 << 20
_INDEX_HEAD_SIZE, _MAX_TOP_K, _INDEX_HEADS = 128, 2048, (8, 16, 24, 32, 64)
_MLA_HEAD_SIZES, _MAX_HEADS = (512, 64), 128
# Values of the fused operators' `*_quant_mode` and `attention_mode`.
_PER_TILE, _ABSORBED = 2, 2


def token_chunks(num_tokens: int, elements_per_token: int) -> Iterator[slice]:
    """Cut the tokens into slices, for each of which a temporary has a bounded size."""
    chunk_size = max(1, _MAX_GATHERED_ELEMENTS // elements_per_token)
    return (slice(first, first + chunk_size) for first in range(0, num_tokens, chunk_size))


def _padded_heads(x: Tensor, count: int) -> Tensor:
    """Return x [num_tokens, num_heads, ...] contiguous, with `count` more heads of zeros."""
    padding = (0, 0) * (x.dim() - 2) + (0, count)
    return (functional.pad(x, padding) if count else x).contiguous()


def _has_fused_block_size(keys: Tensor) -> bool:
    return keys.shape[1] % 16 == 0 and keys.shape[1] <= 1024


def token_table_of(block_table: Tensor, req_indices: Tensor) -> Tensor:
    """Return a block table with a row for each token."""
    return block_table.index_select(0, req_indices)


def _is_beyond(seq_lens: Tensor, top_k: int) -> Tensor:
    return torch.arange(top_k, dtype=torch.int32, device=seq_lens.device) >= seq_lens[:, None]


def _query_ends(seq_lens: Tensor) -> Tensor:
    return torch.arange(1, len(seq_lens) + 1, dtype=torch.int32, device=seq_lens.device)


def write_dsa_cache(per_step: PerStep, key: Tensor, value: Tensor | None, *target: Any) -> None:
    """Run `ops.write_dsa_cache`: scatter each token's key, and value if any, to its slot.

    `target` is (key_cache, value_cache, token_scales, slot_mapping).
    """
    *cache, slot_mapping = target
    DsaCache(*cache).write(
        slot_mapping, key[:, 0], None if value is None else value[:, 0], per_step=per_step
    )


def indexer_topk(
    chip: Chip,
    per_step: PerStep,
    query: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    token_scales: Tensor | None,
    req_indices: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    top_k: int,
) -> Tensor:
    """Run `ops.indexer_topk`, on the lightning indexer where the sizes and the chip allow it.

    Returns int32 [num_tokens, top_k], padded with -1.
    """
    cache = DsaCache(key_cache, None, token_scales)
    token_table = per_step(token_table_of, block_table, req_indices)
    fits = (
        query.shape[2] == _INDEX_HEAD_SIZE
        and query.shape[1] <= _INDEX_HEADS[-1]
        and top_k <= _MAX_TOP_K
    )
    # The operator indexes int8 keys and their scales with one block table.
    fits = (
        fits
        and _has_fused_block_size(key_cache)
        and (token_scales is None or key_cache.is_contiguous())
    )
    is_fused = fits and chip.has("npu_lightning_indexer")
    select = partial(_fused_topk, per_step) if is_fused else _composed_topk
    topk_indices = select(query, weights, cache, seq_lens, token_table, top_k)
    return topk_indices.masked_fill_(per_step(_is_beyond, seq_lens, top_k), -1)


def _fused_topk(
    per_step: PerStep,
    query: Tensor,
    weights: Tensor,
    cache: DsaCache,
    seq_lens: Tensor,
    token_table: Tensor,
    top_k: int,
) -> Tensor:
    padding = min(n for n in _INDEX_HEADS if n >= query.shape[1]) - query.shape[1]
    query, weights = _padded_heads(query, padding), _padded_heads(weights.to(query.dtype), padding)
    keys, token_table = as_contiguous_blocks(cache.keys, token_table)
    options = {
        "actual_seq_lengths_query": per_step(_query_ends, seq_lens),
        "actual_seq_lengths_key": seq_lens,
        "block_table": token_table,
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": top_k,
        "sparse_mode": 0,
    }
    if cache.scales is None:
        return torch_npu.npu_lightning_indexer(query, keys, weights, **options)[0][:, 0]
    quantized, scales = quantize_per_token(query)
    factors = weights.half(), scales[..., 0].half(), cache.scales[..., 0]
    return torch_npu.npu_quant_lightning_indexer(quantized, keys, *factors, 0, 0, **options)[:, 0]


def _composed_topk(
    query: Tensor,
    weights: Tensor,
    cache: DsaCache,
    seq_lens: Tensor,
    token_table: Tensor,
    top_k: int,
) -> Tensor:
    positions = torch.arange(
        max(top_k, token_table.shape[1] * cache.keys.shape[1]), device=query.device
    )
    head_size, topk_indices = query.shape[2], []
    for tokens in token_chunks(len(query), len(positions) * head_size):
        keys = cache.read(
            token_table[tokens],
            positions.expand(len(token_table[tokens]), -1),
            (head_size, 0),
            query.dtype,
        )
        scores = (weights[tokens, None].float() @ (query[tokens].float() @ keys.mT).relu())[:, 0]
        topk_indices.append(
            scores.masked_fill(positions >= seq_lens[tokens, None], -torch.inf).topk(top_k).indices
        )
    return torch.cat(topk_indices).int()


def _pool_layout(seq_lens: Tensor, num_pools: int, pool_size: int) -> tuple[Tensor, Tensor]:
    """Return where `expand_pools`' result is not from a selected pool, and its value there."""
    lengths = seq_lens[:, None]
    columns = torch.arange(
        (num_pools + 1) * pool_size - 1, dtype=torch.int32, device=lengths.device
    )
    num_pooled = floor_divide(lengths, pool_size) * pool_size
    past_selected = columns - num_pooled.clamp(max=num_pools * pool_size)
    tail = num_pooled + past_selected
    return past_selected >= 0, tail.masked_fill(tail >= lengths, -1)


def expand_pools(
    per_step: PerStep, pool_indices: Tensor, seq_lens: Tensor, pool_size: int
) -> Tensor:
    """Run `ops.expand_pools`: list the entries of the selected pools, and of the incomplete one."""
    offsets = torch.arange(pool_size, dtype=torch.int32, device=pool_indices.device)
    entries = (pool_indices[..., None] * pool_size + offsets).flatten(1)
    is_tail, tail = per_step(_pool_layout, seq_lens, pool_indices.shape[1], pool_size)
    return torch.where(is_tail, tail, functional.pad(entries, (0, pool_size - 1)))


class DSACall(NamedTuple):
    """The arguments of `ops.dsa_attention`."""

    out: Tensor
    log_sum_exp: Tensor | None
    query: Tensor
    query_rope: Tensor | None
    key_cache: Tensor
    value_cache: Tensor | None
    token_scales: Tensor | None
    req_indices: Tensor
    seq_lens: Tensor
    block_table: Tensor
    topk_indices: Tensor | None
    window: int
    dcp_rank: int
    dcp_size: int
    interleave: int
    scale: float
    sinks: Tensor | None

    @property
    def head_sizes(self) -> tuple[int, int]:
        """The query's latent size and its RoPE size, which is 0 without a RoPE part."""
        return self.query.shape[2], 0 if self.query_rope is None else self.query_rope.shape[2]


def dsa_attention(chip: Chip, per_step: PerStep, call: DSACall) -> None:
    """Run `ops.dsa_attention`, on the fused sparse attention where possible.

    The fused operator returns no log-sum-exp for a paged KV cache, so sinks and DCP cannot use it.
    """
    token_table = per_step(token_table_of, call.block_table, call.req_indices)
    plain = (
        call.log_sum_exp is None
        and call.sinks is None
        and call.topk_indices is not None
        and call.dcp_size == 1
    )
    fits = (
        call.head_sizes == _MLA_HEAD_SIZES
        and call.query.shape[1] <= _MAX_HEADS
        and _has_fused_block_size(call.key_cache)
    )
    if plain and fits and chip.has("npu_sparse_flash_attention"):
        _fused(call, token_table, per_step(_query_ends, call.seq_lens))
    else:
        _composed(call, token_table)


def _fused(call: DSACall, token_table: Tensor, query_ends: Tensor) -> None:
    assert call.query_rope is not None and call.topk_indices is not None
    keys, num_heads = call.key_cache, call.query.shape[1]
    padding = (1 << (num_heads - 1).bit_length()) - num_heads
    query, rotary = (_padded_heads(x, padding) for x in (call.query, call.query_rope))
    inputs = keys, keys, call.topk_indices[:, None].contiguous(), call.scale
    options = {
        "block_table": token_table,
        "actual_seq_lengths_query": query_ends,
        "actual_seq_lengths_kv": call.seq_lens,
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "attention_mode": _ABSORBED,
    }
    if keys.dtype == torch.int8:
        both = torch.cat((query, rotary), dim=-1)
        out = torch_npu.npu_kv_quant_sparse_flash_attention(
            both, *inputs, _PER_TILE, _PER_TILE, **options
        )
    else:
        rotaries = {"query_rope": rotary, "key_rope": call.value_cache}
        out, _, _ = torch_npu.npu_sparse_flash_attention(query, *inputs, **options | rotaries)
    call.out.copy_(out[:, :num_heads, : call.out.shape[2]])


def _composed(call: DSACall, token_table: Tensor) -> None:
    cache = DsaCache(call.key_cache, call.value_cache, call.token_scales)
    seq_lens = call.seq_lens[:, None]
    max_seq_len = call.window or token_table.shape[1] * call.key_cache.shape[1] * call.dcp_size
    positions = (
        seq_lens - 1 - torch.arange(max_seq_len, device=token_table.device)
        if call.topk_indices is None
        else call.topk_indices
    )
    masked, local_indices = positions < 0, positions
    if call.dcp_size > 1:
        turn = floor_divide(positions, call.interleave)
        masked |= turn % call.dcp_size != call.dcp_rank
        local_turn = floor_divide(turn, call.dcp_size)
        local_indices = local_turn * call.interleave + positions % call.interleave
    query = (
        call.query if call.query_rope is None else torch.cat((call.query, call.query_rope), dim=-1)
    )

    for tokens in token_chunks(len(query), positions.shape[1] * query.shape[2]):
        # A masked slot may hold anything, and a weight of 0 does not cancel a NaN.
        keys = cache.read(
            token_table[tokens], local_indices[tokens], call.head_sizes, query.dtype
        ).masked_fill(masked[tokens, :, None], 0)
        scores = (query[tokens].float() @ keys.mT * call.scale).masked_fill(
            masked[tokens, None], -torch.inf
        )
        lse = scores.logsumexp(-1)
        lse = lse if call.sinks is None else torch.logaddexp(lse, call.sinks.float())
        probs = (scores - lse.clamp(min=torch.finfo(lse.dtype).min)[..., None]).exp()
        call.out[tokens] = probs @ keys[..., : call.head_sizes[0]]
        if call.log_sum_exp is not None:
            call.log_sum_exp[tokens] = lse


def compress_kv(
    out: Tensor,
    key_cache: Tensor,
    req_indices: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    bias: Tensor,
) -> None:
    """Run `ops.compress_kv`: pool each completed window of `ratio` entries into `out`.

    Only as many tokens are pooled as can end a window: one per request, plus one per `ratio`.
    """
    (ratio, entry_size), head_size, ends = bias.shape, out.shape[1], seq_lens % len(bias) == 0
    ending = ends.float().topk(min(len(out), len(out) // ratio + len(block_table))).indices
    offsets = torch.arange(-entry_size // head_size * ratio, 0, device=out.device)
    pooled = out.new_zeros(out.shape)

    def halves(x: Tensor) -> Tensor:
        """Select from each window the half of the channels that it contributes to this entry."""
        return torch.cat(
            [
                window[..., n * head_size :][..., :head_size]
                for n, window in enumerate(x.split(ratio, dim=1))
            ],
            dim=1,
        )

    for part in token_chunks(len(ending), 2 * entry_size * len(offsets)):
        tokens = ending[part]
        entries = seq_lens[tokens][:, None] + offsets
        token_table = block_table[req_indices[tokens].long()]
        values, scores = (
            DsaCache(key_cache, None, None)
            .read(token_table, entries, (2 * entry_size, 0), out.dtype)
            .chunk(2, dim=-1)
        )
        absent = (entries < 0)[..., None]
        scores = (scores + bias.repeat(entry_size // head_size, 1)).masked_fill(absent, -torch.inf)
        sums = (halves(values.masked_fill(absent, 0)) * halves(scores).softmax(1)).sum(1)
        torch_npu.npu_scatter_nd_update_(pooled, tokens[:, None], sums.to(out.dtype))
    out.copy_(pooled.masked_fill(~ends[:, None], 0))
