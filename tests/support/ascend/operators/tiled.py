"""The 310P's attention, from the ATB library. It has no pages, so this follows ATB's layouts."""

import torch

from tests.support.ascend.operators.attention import attend, store
from tests.support.ascend.operators.vendor import vendor
from tests.support.ascend.state import NZ, npu_state, require

_CACHES = ("key_cache", "value_cache")


def _by_token(cache):
    """[blocks, channels / 16, tokens, 16] as [blocks, tokens, channels / 16, 16]."""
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
    size, width = caches[0].shape[2], query.shape[2]
    require(query.dtype == torch.float16 and blocks.dtype == torch.int32, "the types")
    require(size in (64, 128) and size * width <= 128 * 128, "a head's block is 128 x 128 at most")
    own = blocks[: -(-length // size)].long()
    key, value = (_by_token(x)[own].reshape(-1, kv_heads, width)[:length] for x in caches)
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
    for row, length in enumerate(context_lens.tolist()):
        own = query[row, None], (key_cache, value_cache), block_table[row], length
        out[row] = _attend(*own, num_kv_heads, scale_value, 0)[0]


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
        rows, start = slice(start, start + int(count)), start + int(count)
        own = query[rows], (key_cache, value_cache), blocks, length
        out[rows] = _attend(*own, num_kv_heads, scale_value, added[rows, :length])
