"""Multi-head latent attention. Its cache has latents for keys, and rotary parts for values."""

import torch
from torch import Tensor

from vllm_piton.ops.attention import iter_requests, read_kv_cache
from vllm_piton.ops.operator import operator


def mla_expand_threshold(latent: int, plain: int, value: int) -> int:
    """The fewest rows for which expanding a request's context repays, or 0 if none do.

    Absorbed, each row meets each token over twice the latent width. Expanded, it meets it over a
    head's own widths, once that token has been projected.
    """
    saved = 2 * latent - plain - value
    return -(-latent * (plain + value) // saved) if saved > 0 else 0


@operator(mutates=("out", "log_sum_exp"))
def mla_attention(
    out: Tensor,
    log_sum_exp: Tensor | None,
    query: Tensor,
    rotary_query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    query_starts: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    absorb: list[Tensor],
    key_up: list[Tensor],
    value_up: list[Tensor],
    latent: int,
    scale: float,
    expand_from: int,
    causal: bool,
) -> None:
    """Attention of queries [rows, heads, width], with its requests as for `paged_attention`.

    The weights are stacks with a matrix for each head. A head's key is `key_up` of a token's latent
    and then its rotary part, and its value is `value_up` of the latent. `absorb` is the transpose
    of `key_up`, with which a device takes the query to the latent instead. It does so for every
    request of fewer than `expand_from` rows, and for all if that is 0.
    """
    cache = key_cache, value_cache, token_scales, channel_scales
    for rows, length, blocks in iter_requests(len(query), query_starts, seq_lens, block_table):
        seen = torch.arange(length)
        latents, rotary = (part[:, 0] for part in read_kv_cache(*cache, blocks, seen))
        keys = torch.einsum("kl,hdl->khd", latents, key_up[0].float())
        values = torch.einsum("kl,hdl->khd", latents, value_up[0].float())
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), keys)
        scores += torch.einsum("qhd,kd->hqk", rotary_query[rows].float(), rotary)
        if causal:
            later = torch.arange(length - scores.shape[1], length)[:, None] < seen
            scores = scores.masked_fill(later.to(query.device), -torch.inf)
        out[rows] = torch.einsum("hqk,khd->qhd", (scores * scale).softmax(-1), values)
        if log_sum_exp is not None:
            log_sum_exp[rows] = (scores * scale).logsumexp(-1).T
