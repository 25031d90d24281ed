"""DSA (DeepSeek sparse attention): operators that select entries of a KV cache with one head.

Each token has a context of its own: the first context_lens[i] entries of the blocks in
block_table[req_indices[i]]. The KV cache is as in `ops.write_kv_cache`, but may have no values.
"""

import torch
from torch import Tensor

from vllm_piton.ops.attention import read_kv_cache, write_kv_cache
from vllm_piton.ops.operator import operator


def _values_or_empty(values: Tensor | None, keys: Tensor) -> Tensor:
    return keys[..., :0] if values is None else values


def _read(
    keys: Tensor, values: Tensor | None, scales: Tensor | None, blocks: Tensor, entries: Tensor
) -> Tensor:
    """Return each entry's key and then its value, in float32."""
    both = read_kv_cache(keys, _values_or_empty(values, keys), scales, None, blocks, entries)
    return torch.cat(both, dim=-1)[:, 0]


@operator(mutates=("key_cache", "value_cache", "token_scales"))
def write_dsa_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    token_scales: Tensor | None,
    slot_mapping: Tensor,
) -> None:
    """Store key [num_tokens, 1, head_size], and the value if there is one, in a DSA KV cache."""
    if value is None or value_cache is None:
        value, value_cache = key[..., :1], torch.empty_like(key_cache[..., :1])
    write_kv_cache.reference(key, value, key_cache, value_cache, token_scales, None, slot_mapping)


@operator(lambda query, *rest: query.new_empty((query.shape[0], rest[-1]), dtype=torch.int32))
def indexer_topk(
    query: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    token_scales: Tensor | None,
    req_indices: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    top_k: int,
) -> Tensor:
    """Return the indices [num_tokens, top_k] of each token's best entries, as DSA's indexer does.

    `query` is [num_tokens, num_heads, head_size], and `weights` [num_tokens, num_heads].

    An entry's score is the sum of weight * relu(query . key) over the heads. The indices come in
    any order, and are padded with -1 if the context is shorter than `top_k`.
    """
    topk_indices = torch.full((len(query), top_k), -1, dtype=torch.int32, device=query.device)
    for token, length in enumerate(context_lens.tolist()):
        keys = _read(
            key_cache, None, token_scales, block_table[req_indices[token]], torch.arange(length)
        )
        scores = weights[token].float() @ (query[token].float() @ keys.T).relu()
        best = scores.argsort(descending=True, stable=True)[:top_k]
        topk_indices[token, : len(best)] = best.sort().values
    return topk_indices


def _expanded_shape(pool_indices: Tensor, context_lens: Tensor, pool_size: int) -> Tensor:
    num_tokens, num_pools = pool_indices.shape
    return pool_indices.new_empty((num_tokens, (num_pools + 1) * pool_size - 1))


@operator(_expanded_shape)
def expand_pools(pool_indices: Tensor, context_lens: Tensor, pool_size: int) -> Tensor:
    """Return the `topk_indices` of each token's selected pools, as GLM-5.3's indexer does.

    Pool p has the `pool_size` entries from p * pool_size. `pool_indices` [num_tokens, num_pools] is
    what `indexer_topk` has selected from a context's complete pools. The entries of an incomplete
    last pool follow theirs, and then -1 up to [num_tokens, (num_pools + 1) * pool_size - 1].
    """
    topk_indices = _expanded_shape(pool_indices, context_lens, pool_size).fill_(-1)
    for token, length in enumerate(context_lens.tolist()):
        pools = pool_indices[token, : length // pool_size].tolist()
        entries = [pool * pool_size + offset for pool in pools for offset in range(pool_size)]
        entries += range(length - length % pool_size, length)
        topk_indices[token, : len(entries)] = topk_indices.new_tensor(entries)
    return topk_indices


@operator(mutates=("out", "log_sum_exp"))
def dsa_attention(
    out: Tensor,
    log_sum_exp: Tensor | None,
    query: Tensor,
    query_rope: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    token_scales: Tensor | None,
    req_indices: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    topk_indices: Tensor | None,
    window: int,
    cp_rank: int,
    cp_size: int,
    cp_interleave: int,
    scale: float,
    sinks: Tensor | None,
) -> None:
    """Write the sparse attention of query [num_tokens, num_heads, kv_lora_rank] to `out`.

    All heads attend to the latents in `key_cache`. A key goes on with its RoPE part in
    `value_cache`, if there is one. A token attends to its `topk_indices`, or else to its last
    `window` entries, or else to all.

    Under context parallelism the `cp_size` ranks hold runs of `cp_interleave` entries in turn, and
    each attends only to its own. A token without any entry gets zeros, and a log-sum-exp of minus
    infinity. Sinks are as in `paged_attention`.
    """
    queries = query if query_rope is None else torch.cat((query, query_rope), dim=-1)
    for token, length in enumerate(context_lens.tolist()):
        entries = torch.arange(max(0, length - window) if window else 0, length)
        if topk_indices is not None:
            entries = topk_indices[token][topk_indices[token] >= 0].cpu()
        entries = entries[entries // cp_interleave % cp_size == cp_rank]
        local_entries = (
            entries // (cp_interleave * cp_size) * cp_interleave + entries % cp_interleave
        )
        keys = _read(
            key_cache, value_cache, token_scales, block_table[req_indices[token]], local_entries
        )
        scores = queries[token].float() @ keys.T * scale
        total = scores.logsumexp(-1)
        total = total if sinks is None else torch.logaddexp(total, sinks.float())
        out[token] = (scores - total[:, None]).exp() @ keys[:, : query.shape[-1]]
        if log_sum_exp is not None:
            log_sum_exp[token] = total


@operator(mutates=("out",))
def compress_kv(
    out: Tensor,
    key_cache: Tensor,
    req_indices: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    bias: Tensor,
) -> None:
    """Pool runs of KV cache entries into `out` [num_tokens, head_size], as DeepSeek V4 does.

    A run has len(bias) entries. A token that ends a run gets it pooled, and other tokens get zeros.
    An entry holds values and then as many scores, to which the bias of its position in the run is
    added. Each channel has its own softmax. If the values are twice as wide as `out`, their first
    halves are pooled with the next run.
    """
    ratio, width = len(bias), out.shape[1]
    num_runs = bias.shape[1] // width
    out.zero_()
    for token, length in enumerate(context_lens.tolist()):
        if length and length % ratio == 0:
            entries = torch.arange(max(0, length - num_runs * ratio), length)
            both = _read(key_cache, None, None, block_table[req_indices[token]], entries)
            values, scores = both.chunk(2, dim=1)
            halves = torch.arange(len(entries)), (entries - length) // ratio
            values, scores = (
                x.view(-1, num_runs, width)[halves]
                for x in (values, scores + bias[entries % ratio])
            )
            out[token] = (values * scores.softmax(0)).sum(0)
