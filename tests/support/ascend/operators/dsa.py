"""Emulated DSA operators: the lightning indexer and sparse attention, on a paged KV cache."""

from itertools import pairwise

import torch

from tests.support.ascend.operators.attention import attend
from tests.support.ascend.operators.vendor import HALVES, nothing, vendor
from tests.support.ascend.state import npu_state, require

_PAGED = ["query", "key", "block_table", "actual_seq_lengths_query"]


def _visible_slots(query, key, ends, lengths, table, layouts, sparse_mode):
    """Yield, per query token, the blocks and offsets of the keys that it may attend to."""
    require(layouts == ("TND", "PA_BSND") and sparse_mode in (0, 3), "the layouts and the mode")
    require({x.dtype for x in (ends, lengths, table)} == {torch.int32}, "int32 lengths and tables")
    require(len(ends) == len(lengths) == len(table) and ends[-1] == len(query), "a row for each")
    size = key.shape[1]
    require(size in range(16, 1025, 16) and key.shape[2] == 1, "blocks of one KV head")
    for (start, end), length, blocks in zip(
        pairwise([0, *ends.tolist()]), lengths.tolist(), table, strict=True
    ):
        for token in range(start, end):
            seen = torch.arange(length - (end - 1 - token) * (sparse_mode == 3))
            yield blocks[seen // size].long(), seen % size


def _topk(query, key, weights, top_k, *where):
    heads = (8, 16, 24, 32, 64) if npu_state.soc_version == 260 else range(1, 65)
    require(
        query.shape[1] in heads and query.shape[2] == key.shape[3] == 128, "the indexer's heads"
    )
    require(1 <= top_k <= 2048, "the count")
    # The documentation does not say what follows a token's last valid index.
    topk_indices = torch.full((len(query), 1, top_k), 10**6, dtype=torch.int32)
    for token, slots in enumerate(_visible_slots(query, key, *where)):
        scores = weights[token].double() @ (
            query[token].double() @ key[slots][:, 0].double().T
        ).clamp(min=0)
        best = scores.argsort(descending=True)[:top_k]
        topk_indices[token, 0, : len(best)] = best
    return topk_indices


@vendor("npu_lightning_indexer", dense=[*_PAGED, "weights"])
def lightning_indexer(
    query,
    key,
    weights,
    actual_seq_lengths_query,
    actual_seq_lengths_key,
    block_table,
    layout_query,
    layout_key,
    sparse_count,
    sparse_mode,
):
    require(query.dtype == key.dtype == weights.dtype and query.dtype in HALVES, "one 16-bit type")
    where = (
        actual_seq_lengths_query,
        actual_seq_lengths_key,
        block_table,
        (layout_query, layout_key),
        sparse_mode,
    )
    return _topk(query, key, weights, sparse_count, *where), nothing(query.dtype)


@vendor(
    "npu_quant_lightning_indexer",
    dense=[*_PAGED, "weights", "query_dequant_scale", "key_dequant_scale"],
)
def quant_lightning_indexer(
    query,
    key,
    weights,
    query_dequant_scale,
    key_dequant_scale,
    query_quant_mode,
    key_quant_mode,
    actual_seq_lengths_query,
    actual_seq_lengths_key,
    block_table,
    layout_query,
    layout_key,
    sparse_count,
    sparse_mode,
):
    require(
        query.dtype == key.dtype == torch.int8 and query_quant_mode == key_quant_mode == 0,
        "int8 by token",
    )
    require(
        {x.dtype for x in (weights, query_dequant_scale, key_dequant_scale)} == {torch.float16},
        "float16 factors",
    )
    require(
        (query_dequant_scale.shape, key_dequant_scale.shape) == (query.shape[:2], key.shape[:3]),
        "a scale for each head",
    )
    where = (
        actual_seq_lengths_query,
        actual_seq_lengths_key,
        block_table,
        (layout_query, layout_key),
        sparse_mode,
    )
    scaled = (
        query * query_dequant_scale[..., None].double(),
        key * key_dequant_scale[..., None].double(),
    )
    return _topk(*scaled, weights, sparse_count, *where)


def _attend_to_topk(query, key, indices, scale, attention_mode, *where):
    require(attention_mode == 2 and query.shape[2] == key.shape[3] == 576, "absorbed, 512 + 64")
    require(query.dtype in HALVES and query.shape[1] in [2**n for n in range(8)], "the heads")
    require(indices.dtype == torch.int32 and indices.shape[:2] == (len(query), 1), "the indices")
    outs = []
    for token, slots in enumerate(_visible_slots(query, key, *where)):
        selected = indices[token, 0][: int((indices[token, 0] >= 0).sum())].long()
        require(
            len(selected) and 0 <= selected.min() <= selected.max() < len(slots[0]),
            "the valid indices come first",
        )
        keys = key[slots][selected]
        outs.append(attend(query[token, None], keys, keys[..., :512], scale, 0)[0])
    return torch.cat(outs).to(query.dtype)


@vendor(
    "npu_sparse_flash_attention",
    dense=[*_PAGED, "value", "sparse_indices", "query_rope", "key_rope"],
)
def sparse_flash_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    block_table,
    actual_seq_lengths_query,
    actual_seq_lengths_kv,
    query_rope,
    key_rope,
    layout_query,
    layout_kv,
    sparse_mode,
    attention_mode,
):
    require(
        key.data_ptr() == value.data_ptr() and query.dtype == key.dtype, "the keys are the values"
    )
    where = (
        actual_seq_lengths_query,
        actual_seq_lengths_kv,
        block_table,
        (layout_query, layout_kv),
        sparse_mode,
    )
    joined = torch.cat((query, query_rope), -1), torch.cat((key, key_rope), -1)
    return (
        _attend_to_topk(*joined, sparse_indices, scale_value, attention_mode, *where),
        nothing(),
        nothing(),
    )


@vendor("npu_kv_quant_sparse_flash_attention", dense=[*_PAGED, "value", "sparse_indices"])
def kv_quant_sparse_flash_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    key_quant_mode,
    value_quant_mode,
    block_table,
    actual_seq_lengths_query,
    actual_seq_lengths_kv,
    layout_query,
    layout_kv,
    sparse_mode,
    attention_mode,
):
    require(key.dtype == value.dtype == torch.int8 and key.shape[3] == 656, "rows of 656 bytes")
    require(key_quant_mode == value_quant_mode == 2, "scales by tile")
    quantized, rotary, scales = (x.contiguous() for x in key.split([512, 128, 16], -1))
    latents = quantized * scales.view(torch.float32).repeat_interleave(128, -1)
    keys = torch.cat((latents, rotary.view(query.dtype)), -1)
    where = (
        actual_seq_lengths_query,
        actual_seq_lengths_kv,
        block_table,
        (layout_query, layout_kv),
        sparse_mode,
    )
    return _attend_to_topk(query, keys, sparse_indices, scale_value, attention_mode, *where)
