"""Emulated FIA (fused infer attention), KV cache writes, and the merge of partial attention."""

import inspect
from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.support.ascend.operators.vendor import HALVES, nothing, vendor
from tests.support.ascend.state import require

_DENSE = ("query", "key", "value", "query_rope", "key_rope", "atten_mask", "block_table")


def store(cache, slots, rows):
    """Scatter to `cache` [num_blocks, block_size, ...]. A duplicated slot gets a junk value."""
    require(0 <= slots.min() <= slots.max() < cache.shape[0] * cache.shape[1], "slots in the cache")
    twice = slots.bincount()[slots] > 1
    rows = torch.where(twice.view(-1, *[1] * (rows.dim() - 1)), 99, rows)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


@vendor(
    "npu_scatter_pa_kv_cache",
    dense=["key", "value", "key_cache", "value_cache", "slot_mapping"],
    writes=["key_cache", "value_cache"],
)
def scatter_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    require(cache_mode == "Norm", "an ND cache needs the mode Norm")
    require(len({x.dtype for x in (key, value, key_cache, value_cache)}) == 1, "one type")
    require(slot_mapping.dtype == torch.int32, "vllm-ascend's slots are int32")
    require(key.dim() == 3 and key.shape[:2] == value.shape[:2], "rows of heads")
    for cache, rows in ((key_cache, key), (value_cache, value)):
        require(cache.shape[2:] == rows.shape[1:], "a cache of [blocks, tokens, heads, width]")
        store(cache, slot_mapping.long(), rows)


def attend(query, key, value, scale, bias):
    """Attend one request, all [num_tokens, num_heads, head_size]. Return output and log-sum-exp."""
    by_group = query.double().unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("sghd,tgd->ghst", by_group, key.double()) * scale + bias
    peak = scores.max(-1, keepdim=True).values
    total = (scores - peak).exp().sum(-1, keepdim=True)
    out = torch.einsum("ghst,tgd->sghd", (scores - peak).exp() / total, value.double())
    return out.flatten(1, 2), (peak + total.log()).flatten(0, 1).transpose(0, 1).float()


def _requests(a):
    """Return each request's query [query_len, num_heads, head_size] and its KV length."""
    layout, heads = a.input_layout, a.num_query_heads
    require(layout in ("TND", "BSH", "BSND"), f"the layout {layout} is not emulated")
    require(a.query.dim() == (4 if layout == "BSND" else 3), "the dimensions of the layout")
    if layout != "TND":
        queries = a.query.reshape(*a.query.shape[:2], heads, -1)
        lengths = a.actual_seq_kvlen or [a.key.shape[1]] * len(queries)
        require(a.block_table is None or a.actual_seq_kvlen, "a paged cache needs lengths")
        if a.actual_seq_qlen:
            require(max(a.actual_seq_qlen) <= a.query.shape[1], "a query is within its padding")
            queries = [rows[:n] for rows, n in zip(queries, a.actual_seq_qlen, strict=True)]
        return list(zip(queries, lengths, strict=True))
    ends = [0, *a.actual_seq_qlen]
    require(ends == sorted(ends) and ends[-1] == len(a.query) and len(ends) <= 4097, "query ends")
    require(a.query.shape[1] == heads and len(a.actual_seq_kvlen) == len(ends) - 1, "TND's sizes")
    query = a.query if a.query_rope is None else torch.cat((a.query, a.query_rope), -1)
    rows = [query[start:end] for start, end in pairwise(ends)]
    lengths = a.actual_seq_kvlen
    if a.block_table is None:
        require(lengths[-1] == len(a.key), "without a block table, KV lengths are cumulative")
        lengths = [end - start for start, end in pairwise([0, *lengths])]
    return list(zip(rows, lengths, strict=True))


def _check_head_sizes(a, head_sizes, max_query_len):
    heads, kv_heads = a.num_query_heads, a.num_key_value_heads
    require((a.query_rope is None) == (a.key_rope is None), "both rotary parts or neither")
    if a.query_rope is not None:
        require(head_sizes == (512, 512) and a.query_rope.shape[-1] == 64, "latents are 512 + 64")
        require(kv_heads == 1 and heads in [2**n for n in range(8)], "the heads of a latent")
        require(max_query_len <= 16, "absorbed MLA takes up to 16 query tokens")
        return
    require(heads % kv_heads == 0 and heads <= min(256, 64 * kv_heads), "the groups of heads")
    if a.input_layout == "TND":
        legal = [(128, 128), (192, 128), *([(64, 64)] if heads == kv_heads else [])]
        require(head_sizes in legal, f"TND has no heads of {head_sizes}")
        require(
            head_sizes[0] != 192 or a.query.dtype == torch.bfloat16, "heads of 192 are bfloat16"
        )
    else:
        multiple = 32 if a.key.dtype == torch.int8 else 16
        require(
            head_sizes[0] == head_sizes[1] <= 512 and head_sizes[0] % multiple == 0, "the head size"
        )


def _check_block_table(a, requests, max_query_len):
    table, size = a.block_table, a.block_size
    require(table.dtype == torch.int32 and table.shape[0] == len(requests), "a table row each")
    require(table.shape[1] * size >= max(length for _, length in requests), "the table's width")
    # The documentation requires this for every layout. CANN checks it only in the prefill kernels.
    if a.query_rope is None and (a.input_layout == "TND" or max_query_len > 1):
        named = sum(-(-length // size) for _, length in requests)
        require(named <= len(a.key), "the requests name no more blocks than the cache has")
    needs_128 = max_query_len > 1 and a.query_rope is None
    require(size % (128 if needs_128 else 32) == 0 and size <= 512, f"no blocks of {size}")
    by_head = a.key.dim() == 4
    require(
        a.key.shape[1 + by_head] == size, "a cache of [blocks, size, H] or [blocks, N, size, D]"
    )
    require(not by_head or a.query_rope is not None, "only latents are paged by head here")
    require(a.key.numel() < 2**31, "a cache is indexed with 32 bits")


def _tokens(a, cache, request, length):
    """Return one request's entries of `cache` as [kv_len, num_kv_heads, head_size]."""
    if a.block_table is not None:
        blocks = a.block_table[request, : -(-length // a.block_size)].long()
        require(blocks.min() >= 0, "blocks exist")
        gathered = cache[blocks].transpose(1, 2) if cache.dim() == 4 else cache[blocks]
        cache = gathered.flatten(0, 1)
    elif a.input_layout == "TND":
        cache = cache[[0, *a.actual_seq_kvlen][request] :]
    else:
        cache = cache[request]
    return cache[:length].reshape(length, a.num_key_value_heads, -1)


def _dequantized(a, quantized, scale, offset, request):
    require(a.key_quant_mode == a.value_quant_mode and scale.is_contiguous(), "one mode")
    if a.key_quant_mode == 5:
        shape = (len(a.key), a.num_key_value_heads, a.block_size)
        require((scale.shape, scale.dtype, offset) == (shape, torch.float32, None), "paged scales")
        return quantized * _tokens(a, scale[..., None], request, len(quantized))
    require(a.key_quant_mode == 0 and scale.dtype == offset.dtype == a.query.dtype, "by channel")
    require(scale.shape == offset.shape == (1, a.key.shape[2]), "a scale for each channel")
    return (quantized + offset.view(quantized.shape[1:]).float()) * scale.view(quantized.shape[1:])


def _hidden(a, request, rows, length, max_query_len):
    mask, mode = a.atten_mask, a.sparse_mode
    require(mask is None or mask.dtype in (torch.bool, torch.int8, torch.uint8), "the mask's type")
    if mode == 0 and mask is not None:
        wide = mask.shape[1] >= a.block_table.shape[1] * a.block_size
        require(a.input_layout != "TND" and max_query_len == 1 and wide, "a mask of [B, KV_S]")
        return mask[request, None, :length].bool()
    # The mode is documented to have no effect on a one-token query without a RoPE part.
    if mode == 0 or (max_query_len == 1 and a.query_rope is None):
        return torch.zeros(rows, length, dtype=torch.bool)
    require(mode in (3, 4) and mask is not None and mask.shape == (2048, 2048), "the mask")
    require(torch.equal(mask[:64, :64].bool(), ~torch.ones(64, 64).tril().bool()), "a triangle")
    require(mode != 3 or length >= rows, "a causal request has its own keys")
    ahead = torch.arange(length) - torch.arange(length - rows, length)[:, None]
    return ahead > 0 if mode == 3 else (ahead > a.next_tokens) | (-ahead > a.pre_tokens)


@vendor("npu_fused_infer_attention_score_v2", dense=_DENSE)
def fused_attention(
    query,
    key,
    value,
    query_rope,
    key_rope,
    atten_mask,
    actual_seq_qlen,
    actual_seq_kvlen,
    block_table,
    dequant_scale_key,
    dequant_offset_key,
    dequant_scale_value,
    dequant_offset_value,
    num_query_heads,
    num_key_value_heads,
    softmax_scale,
    pre_tokens,
    next_tokens,
    input_layout,
    sparse_mode,
    block_size,
    key_quant_mode,
    value_quant_mode,
    return_softmax_lse,
):
    a = SimpleNamespace(**locals())
    if heads_first := input_layout == "TND_NTD":
        require(query_rope is not None, "only absorbed MLA puts the heads first")
        input_layout = a.input_layout = "TND"
    requests = _requests(a)
    require(all(length > 0 for _, length in requests), "a request without keys is undocumented")
    max_query_len, is_int8 = max(len(rows) for rows, _ in requests), key.dtype == torch.int8
    require(query.dtype in HALVES and key.dtype == value.dtype, "16-bit queries, one cache type")
    require(key.dtype == query.dtype or is_int8, "a cache in the query's type, or int8")
    require(is_int8 == (dequant_scale_key is not None), "int8 comes with scales")
    require(
        not is_int8 or (max_query_len == 1 and input_layout != "TND"), "int8 is for decode, no TND"
    )
    if block_table is not None:
        _check_block_table(a, requests, max_query_len)

    results = []
    for index, (rows, length) in enumerate(requests):
        keys, values = _tokens(a, key, index, length), _tokens(a, value, index, length)
        _check_head_sizes(a, (keys.shape[-1], values.shape[-1]), max_query_len)
        if is_int8:
            keys = _dequantized(a, keys, dequant_scale_key, dequant_offset_key, index)
            values = _dequantized(a, values, dequant_scale_value, dequant_offset_value, index)
        if key_rope is not None:
            keys = torch.cat((keys, _tokens(a, key_rope, index, length)), -1)
        bias = torch.where(_hidden(a, index, len(rows), length, max_query_len), -torch.inf, 0)
        results.append(attend(rows, keys, values, softmax_scale, bias))

    if input_layout != "TND":
        # What a padded place holds is not documented.
        size = query.shape[1]
        results = [
            [torch.cat((x, x.new_full((size - len(x), *x.shape[1:]), torch.nan))) for x in result]
            for result in results
        ]
    outs, lse = zip(*results, strict=True)
    out = torch.cat(outs).to(query.dtype).reshape(*query.shape[:-1], -1).contiguous()
    lse = torch.cat(lse) if input_layout == "TND" else torch.stack(lse).transpose(1, 2)
    out = out.transpose(0, 1).contiguous() if heads_first else out
    return out, lse.contiguous() if return_softmax_lse else nothing()


@vendor("npu_prompt_flash_attention", on_310p=True, dense=["query", "key", "value"])
def prompt_attention(
    query, key, value, num_heads, scale_value, pre_tokens, next_tokens, input_layout
):
    require(input_layout == "BSND" and query.dtype == torch.float16, "BSND in float16")
    require(query.shape == key.shape == value.shape and query.shape[2] == num_heads, "equal heads")
    require(query.shape[3] in range(16, 513, 16), "the head size")
    require(min(pre_tokens, next_tokens) == 2**31 - 1, "a 310P has no band")
    outs = [attend(*qkv, scale_value, 0)[0] for qkv in zip(query, key, value, strict=True)]
    return torch.stack(outs).to(query.dtype)


@vendor("npu_attention_update", dense=["lse", "local_out"])
def attention_update(lse, local_out, update_type):
    require(1 <= len(lse) == len(local_out) <= 16, "1 to 16 parts")
    plain = update_type == 0 and {part.dtype for part in local_out} == {torch.float32}
    require(plain, "vllm-ascend merges float32 results, and takes no log-sum-exp")
    sums, outs = torch.stack(lse), torch.stack(local_out)
    require(sums.dtype == torch.float32 and sums.shape == outs.shape[:-1], "a float for each row")
    require(outs.dim() == 3 and outs.shape[2] in range(8, 513, 8), "the head size")
    peak = sums.max(0).values
    total = peak + (sums - peak).exp().sum(0).log()
    out = (outs.double() * (sums - total).exp()[..., None]).sum(0).to(outs.dtype)
    return out, nothing()


def _into_given(workspace, out, **arguments):
    result, lse = fused_attention(**arguments)
    require(
        workspace is not None and workspace.nbytes >= _workspace_bytes(**arguments), "the workspace"
    )
    require((out[0].shape, out[0].dtype) == (result.shape, result.dtype), "the result's shape")
    require(out[1].shape == (lse.shape if lse.numel() else (1,)), "the log-sum-exp's shape")
    out[0].copy_(result)
    out[1].copy_(lse if lse.numel() else 0)


def _workspace_bytes(query, actual_seq_qlen, query_rope, **_):
    """Return a size that is not monotonic in the token count, like the real workspace's.

    MLA needs more if a request has several query tokens.
    """
    has_drafts = query_rope is not None and len(actual_seq_qlen) < len(query)
    return 4096 * (1 + len(query) % 3 + 3 * has_drafts)


_named = inspect.signature(fused_attention).parameters
_into_given.__signature__ = inspect.Signature(
    [*_named.values(), *list(inspect.signature(_into_given).parameters.values())[:2]]
)
vendor("npu_fused_infer_attention_score_v2.out", dense=(*_DENSE, "out"), writes=["out"])(
    _into_given
)


@vendor("_npu_fused_infer_attention_score_v2_get_max_workspace")
def max_workspace(query, actual_seq_qlen, query_rope, **_):
    return torch.empty(_workspace_bytes(query, actual_seq_qlen, query_rope), dtype=torch.uint8)
