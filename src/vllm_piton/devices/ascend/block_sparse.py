"""Block-sparse attention on Ascend: selection on the lightning indexer, and attention on FIA.

FIA is fused infer attention, the vendor's attention operator. Each token is treated as a request of
its own, so one ACL graph is valid for any step.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_piton.devices.ascend import attention, dsa
from vllm_piton.devices.ascend.attention_runs import MAX_REQUESTS_PER_CALL
from vllm_piton.devices.ascend.attention_tasks import Arguments, AttentionLauncher
from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.dsa_cache import DsaCache
from vllm_piton.devices.ascend.elementwise import floor_divide
from vllm_piton.devices.ascend.per_step import PerStep

_FLOAT32 = torch.finfo(torch.float32)


def _last_blocks(seq_lens: Tensor, block_size: int) -> Tensor:
    return floor_divide(seq_lens - 1, block_size)


def _scored_lens(last_blocks: Tensor, block_size: int, num_local_blocks: int) -> Tensor:
    """Return how many keys lie before each token's local blocks. The indexer needs at least one."""
    return ((last_blocks + (1 - num_local_blocks)) * block_size).clamp(min=1)


def block_topk(
    chip: Chip,
    per_step: PerStep,
    query: Tensor,
    key_cache: Tensor,
    token_scales: Tensor | None,
    req_indices: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    block_size: int,
    num_local_blocks: int,
    top_k: int,
) -> Tensor:
    """Run `ops.block_topk`, without gathering a token's whole context.

    The lightning indexer finds the `top_k * block_size` best keys. Fewer than `top_k` blocks cannot
    hold them all, so they include the best key of each of the `top_k` best blocks. Only those keys
    are gathered and scored again, since the indexer returns no scores.
    """
    cache, num_candidates = DsaCache(key_cache, None, token_scales), top_k * block_size
    last_blocks = per_step(_last_blocks, seq_lens, block_size)
    scored_lens = per_step(_scored_lens, last_blocks, block_size, num_local_blocks)
    where = key_cache, token_scales, req_indices, scored_lens, block_table
    token_table = per_step(dsa.token_table_of, block_table, req_indices)
    num_blocks = max(top_k, -(-block_table.shape[1] * key_cache.shape[1] // block_size))
    per_token = max(num_candidates * query.shape[2], num_blocks * block_size)
    # The indexer sums weight * relu(q . k) over its heads, and relu(x) - relu(-x) is x.
    ones = query.new_full((len(query), 1), 1)
    signs, by_head = torch.cat((ones, -ones), dim=1), []
    for head in query.unbind(1):
        signed = torch.stack((head, -head), dim=1)
        candidates = dsa.indexer_topk(chip, per_step, signed, signs, *where, num_candidates)
        chunks = []
        for tokens in dsa.token_chunks(len(query), per_token):
            entries = candidates[tokens]
            keys = cache.read(token_table[tokens], entries, (query.shape[2], 0), query.dtype)
            by_key = (head[tokens, None].float() @ keys.mT)[:, 0]
            scores = _best_in_blocks(by_key, entries, num_blocks, block_size)
            chunks.append(_select(scores, last_blocks[tokens], num_local_blocks, top_k))
        by_head.append(torch.cat(chunks))
    return torch.stack(by_head, dim=1)


def _best_in_blocks(scores: Tensor, entries: Tensor, num_blocks: int, block_size: int) -> Tensor:
    """Return each block's largest score [num_tokens, num_blocks], which is always finite."""
    # One more block takes the scores of the entries that are -1.
    dense = scores.new_full((len(scores), (num_blocks + 1) * block_size), _FLOAT32.min)
    dense.scatter_(1, entries.masked_fill(entries < 0, num_blocks * block_size).long(), scores)
    best = dense.view(len(scores), -1, block_size).amax(2)[:, :num_blocks]
    return best.masked_fill(best != best, _FLOAT32.min).clamp(_FLOAT32.min, _FLOAT32.max)


def _select(scores: Tensor, last_blocks: Tensor, num_local_blocks: int, top_k: int) -> Tensor:
    """Return each token's local blocks and its best others [num_tokens, top_k], ascending."""
    blocks = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    age = last_blocks[:, None] - blocks
    is_absent = age < 0
    scores = scores.masked_fill(age < num_local_blocks, torch.inf)
    best = scores.masked_fill(is_absent, -torch.inf).topk(top_k).indices
    # Only floats are sorted on the AI Cores. Blocks beyond the context come last.
    return best.int().float().sort().values.int().masked_fill(is_absent[:, :top_k], -1)


class BlockSparseCall(NamedTuple):
    """The arguments of `ops.block_sparse_attention`."""

    out: Tensor
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    token_scales: Tensor | None
    channel_scales: Tensor | None
    req_indices: Tensor
    num_keys: Tensor
    block_table: Tensor
    topk_blocks: Tensor
    sparse_block_size: int
    scale: float

    def selected_table(self, kv_head: int) -> Tensor:
        """Return a block table with a row for each token, of the blocks that a KV head selects."""
        per_block = self.sparse_block_size // self.key_cache.shape[1]
        parts = torch.arange(per_block, dtype=torch.int32, device=self.query.device)
        columns = (self.topk_blocks[:, kv_head, :, None] * per_block + parts).flatten(1)
        width = self.block_table.shape[1]
        indices = self.req_indices[:, None] * width + columns.clamp(0, width - 1)
        return self.block_table.flatten().index_select(0, indices.flatten()).view(indices.shape)

    def as_decode(self, block_table: Tensor) -> attention.AttentionCall:
        """Return the paged attention in which each token is a request with its row of a table."""
        cache = self.key_cache, self.value_cache, self.token_scales, self.channel_scales
        requests = self.num_keys[:0], self.num_keys, block_table
        options = self.scale, 0, 0.0, None, None, True
        arguments: Any = self.out, None, self.query, *cache, *requests, *options
        return attention.AttentionCall(*arguments)


def _lengths(req_indices: Tensor, num_keys: Tensor, tokens: slice) -> Arguments:
    """`req_indices` is the input on the NPU by which `PerStep` knows to keep the result."""
    return {"actual_seq_kvlen": num_keys[tokens].tolist()}


def block_sparse_attention(chip: Chip, launcher: AttentionLauncher, call: BlockSparseCall) -> None:
    """Run `ops.block_sparse_attention` as FIA's decode, on block tables of the selected blocks.

    FIA has one table for all heads. With several KV heads on a rank, it therefore attends with all
    heads to each one's blocks in turn, and that head's share of the result is kept.
    """
    why = attention.why_unfused(call.as_decode(call.block_table))
    if not chip.has_fused_attention or why:
        reason = f", since {why}" if chip.has_fused_attention else ""
        raise chip.unsupported(f"block-sparse attention{reason}", "Choose another model")
    num_kv_heads, per_step = call.key_cache.shape[2], launcher.copies.per_step
    group = call.query.shape[1] // num_kv_heads
    for kv_head in range(num_kv_heads):
        decode = call.as_decode(call.selected_table(kv_head))
        heads = slice(kv_head * group, (kv_head + 1) * group)
        for first in range(0, len(call.query), MAX_REQUESTS_PER_CALL):
            tokens = slice(first, first + MAX_REQUESTS_PER_CALL)
            fixed, out = attention.decode_arguments(decode, tokens, tokens), call.out[tokens]
            varying = partial(per_step, _lengths, call.req_indices, call.num_keys, tokens)
            if num_kv_heads == 1:
                launcher.attention(fixed, varying, out)
            else:
                out[:, heads] = launcher.attention(fixed, varying)[0].view(out.shape)[:, heads]
