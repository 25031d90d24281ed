"""Block-sparse attention, as in MiniMax M3: each KV head attends to its best blocks of keys.

A *sparse block* is `sparse_block_size` consecutive positions of a request, and spans one or more
blocks of the KV cache. As in `ops/dsa.py`, token i has the block table row req_indices[i].
"""

import torch
from torch import Tensor

from vllm_piton.ops.attention import read_kv_cache
from vllm_piton.ops.operator import operator


def _topk_shape(query: Tensor, *rest: object) -> Tensor:
    return query.new_empty((*query.shape[:2], rest[-1]), dtype=torch.int32)  # type: ignore[arg-type]


@operator(_topk_shape)
def block_topk(
    query: Tensor,
    key_cache: Tensor,
    token_scales: Tensor | None,
    req_indices: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    sparse_block_size: int,
    num_local_blocks: int,
    top_k: int,
) -> Tensor:
    """Return the sparse blocks [num_tokens, num_heads, top_k] that each head of a token selects.

    `query` is [num_tokens, num_heads, head_size], and `key_cache` is an indexer's DSA cache. The
    last `num_local_blocks` of a context are always selected, which is from 1 to `top_k`. Any other
    block scores as its largest query . key. The result ascends, and is then padded with -1.
    """
    topk_blocks = _topk_shape(query, top_k).fill_(-1)
    for token, length in enumerate(context_lens.tolist()):
        num_blocks = -(-length // sparse_block_size)
        num_scored = max(num_blocks - num_local_blocks, 0)
        where = block_table[req_indices[token]], torch.arange(num_scored * sparse_block_size)
        keys, _ = read_kv_cache(key_cache, key_cache[..., :0], token_scales, None, *where)
        by_key = query[token].float() @ keys[:, 0].T
        scores = by_key.new_full((query.shape[1], num_blocks), torch.inf)
        scores[:, :num_scored] = by_key.unflatten(1, (num_scored, sparse_block_size)).amax(2)
        best = scores.argsort(descending=True, stable=True)[:, :top_k]
        topk_blocks[token, :, : best.shape[1]] = best.sort().values
    return topk_blocks


@operator(mutates=("out",))
def block_sparse_attention(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    req_indices: Tensor,
    num_keys: Tensor,
    block_table: Tensor,
    topk_blocks: Tensor,
    sparse_block_size: int,
    scale: float,
) -> None:
    """Write the attention of query [num_tokens, num_heads, head_size] to selected keys into `out`.

    The KV cache is that of `paged_attention`, and its block size divides `sparse_block_size`.
    `topk_blocks` [num_tokens, num_kv_heads, top_k] lists sparse blocks for each KV head. Token i
    attends to the first num_keys[i] keys in that list, at least one. `num_keys` is on the host.
    """
    cache = key_cache, value_cache, token_scales, channel_scales
    offsets, group = torch.arange(sparse_block_size), query.shape[1] // key_cache.shape[2]
    for token, count in enumerate(num_keys.tolist()):
        for kv_head, blocks in enumerate(topk_blocks[token].cpu()):
            positions = (blocks[:, None] * sparse_block_size + offsets).flatten()[:count]
            keys, values = read_kv_cache(*cache, block_table[req_indices[token]], positions)
            heads = slice(kv_head * group, (kv_head + 1) * group)
            scores = query[token, heads].float() @ keys[:, kv_head].T * scale
            out[token, heads] = scores.softmax(-1) @ values[:, kv_head]
