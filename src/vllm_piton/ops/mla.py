"""MLA (multi-head latent attention). Its KV cache has latents as keys and RoPE parts as values."""

import torch
from torch import Tensor

from vllm_piton.ops.attention import iter_requests, read_kv_cache
from vllm_piton.ops.operator import operator
from vllm_piton.ops.weight import PackedWeight


def mla_expand_threshold(kv_lora_rank: int, qk_nope_head_dim: int, v_head_dim: int) -> int:
    """Return the query length from which expanded MLA is cheaper than absorbed, or 0 for never.

    Absorbed, each pair of a query and a key costs twice `kv_lora_rank`. Expanded, it costs a head's
    key and value sizes, once that key's latent has been projected.
    """
    saved = 2 * kv_lora_rank - qk_nope_head_dim - v_head_dim
    return -(-kv_lora_rank * (qk_nope_head_dim + v_head_dim) // saved) if saved > 0 else 0


@operator(mutates=("out", "log_sum_exp"))
def mla_attention(
    out: Tensor,
    log_sum_exp: Tensor | None,
    query: Tensor,
    query_rope: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    absorb: PackedWeight,
    key_up: PackedWeight,
    value_up: PackedWeight,
    kv_lora_rank: int,
    scale: float,
    expand_threshold: int,
    causal: bool,
) -> None:
    """Write MLA of query [num_tokens, num_heads, qk_nope_head_dim] and `query_rope` to `out`.

    The requests are as in `paged_attention`. Each weight is a stack with a matrix for each head. A
    head's key is `key_up` of a token's latent and then its RoPE part, and its value is `value_up`
    of the latent.

    `absorb` is the transpose of `key_up`, with which a kernel takes the query into the latent space
    instead. That is MLA's decode path. It serves each request with fewer than `expand_threshold`
    query tokens, and all requests if that is 0. `out` is [num_tokens, num_heads, v_head_dim].
    """
    cache = key_cache, value_cache, token_scales, channel_scales
    for tokens, seq_len, blocks in iter_requests(
        len(query), query_start_loc, seq_lens, block_table
    ):
        key_positions = torch.arange(seq_len)
        latents, key_rope = (part[:, 0] for part in read_kv_cache(*cache, blocks, key_positions))
        keys = torch.einsum("kl,hdl->khd", latents, key_up.data.float())
        values = torch.einsum("kl,hdl->khd", latents, value_up.data.float())
        scores = torch.einsum("qhd,khd->hqk", query[tokens].float(), keys)
        scores += torch.einsum("qhd,kd->hqk", query_rope[tokens].float(), key_rope)
        if causal:
            later = torch.arange(seq_len - scores.shape[1], seq_len)[:, None] < key_positions
            scores = scores.masked_fill(later.to(query.device), -torch.inf)
        out[tokens] = torch.einsum("hqk,khd->qhd", (scores * scale).softmax(-1), values)
        if log_sum_exp is not None:
            log_sum_exp[tokens] = (scores * scale).logsumexp(-1).T
