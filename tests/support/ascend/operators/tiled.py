"""The 310P's emulated attention on an NZ KV cache. ATB has no docs, so this follows its layouts."""

import torch

from tests.support.ascend.operators.attention import attend, store
from tests.support.ascend.operators.vendor import vendor
from tests.support.ascend.state import NZ, npu_state, require

_CACHES = ("key_cache", "value_cache")


def _by_token(cache):
    """View [num_blocks, channels / 16, block_size, 16] with the tokens in the second dimension."""
    require(npu_state.is_310p and cache.format == NZ, "this cache is NZ, and a 310P's")
    require(cache.dtype == torch.float16 and cache.shape[3] == 16, "tiles of 16 float16")
    return cache.transpose(1, 2)


@vendor(
    "atb::_npu_reshape_and_cache",
    on_310p=True,
    dense=["key", "value"],
    tiled=_CACHES,
    writes=_CACHES,
)
def reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    require(slot_indices.dtype == torch.int32 and key.dtype == torch.float16, "the types")
    for cache, rows in ((key_cache, key), (value_cache, value)):
        store(_by_token(cache), slot_indices.long(), rows.view(len(rows), -1, 16))


def _attend(query, caches, blocks, length, kv_heads, scale, added):
    block_size, head_size = caches[0].shape[2], query.shape[2]
    require(query.dtype == torch.float16 and blocks.dtype == torch.int32, "the types")
    require(
        block_size in (64, 128) and block_size * head_size <= 128 * 128,
        "a head's block is 128 x 128 at most",
    )
    block_ids = blocks[: -(-length // block_size)].long()
    key, value = (_by_token(x)[block_ids].reshape(-1, kv_heads, head_size)[:length] for x in caches)
    return attend(query, key, value, scale, added)[0]


@vendor(
    "atb::_npu_paged_attention", on_310p=True, dense=["query", "out"], tiled=_CACHES, writes=["out"]
)
def paged_attention(
    query,
    key_cache,
    value_cache,
    num_kv_heads,
    num_heads,
    scale_value,
    block_table,
    context_lens,
    out,
):
    require(len(query) == len(block_table) == len(context_lens), "one row for each request")
    require(query.shape[1] == num_heads and context_lens.dtype == torch.int32, "heads, lengths")
    for token, length in enumerate(context_lens.tolist()):
        inputs = query[token, None], (key_cache, value_cache), block_table[token], length
        out[token] = _attend(*inputs, num_kv_heads, scale_value, 0)[0]


@vendor(
    "atb::_npu_paged_attention_splitfuse",
    on_310p=True,
    dense=["query", "out", "mask"],
    tiled=(*_CACHES, "mask"),
    on_host=["seq_len"],
    writes=["out"],
)
def split_fuse(
    query,
    key_cache,
    value_cache,
    block_table,
    context_lens,
    mask,
    seq_len,
    num_kv_heads,
    num_heads,
    scale_value,
    out,
):
    require(mask.format == NZ and mask.dtype == torch.float16, "the mask is NZ float16")
    require(mask.shape[::3] == (1, 16) and mask.shape[2] % 16 == 0, "rows in sixteens")
    require(seq_len.sum() == len(query) and query.shape[1] == num_heads, "the query's sizes")
    added, start = mask[0].transpose(0, 1).flatten(1), 0
    for count, length, blocks in zip(seq_len, context_lens.tolist(), block_table, strict=True):
        tokens, start = slice(start, start + int(count)), start + int(count)
        inputs = query[tokens], (key_cache, value_cache), blocks, length
        out[tokens] = _attend(*inputs, num_kv_heads, scale_value, added[tokens, :length])
