"""MLA on Ascend: absorbed for decode and other short queries, and expanded for prefill."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.attention import (
    attend_unpaged,
    gather_blocks,
    nonempty_runs,
    tnd_arguments,
)
from vllm_piton.devices.ascend.attention_runs import RequestBatch, RequestRun
from vllm_piton.devices.ascend.attention_tasks import AttentionLauncher
from vllm_piton.devices.ascend.gemm import linear_by_head
from vllm_piton.ops import PackedWeight

# The vendor's MLA decode kernel takes up to this many query tokens for each request.
_MAX_ABSORBED_QUERY_LEN = 16
_FUSED_HEAD_SIZES = 512, 64  # kv_lora_rank and qk_rope_head_dim.
_MAX_HEADS = 128
# A long context is expanded for as many heads at a time as fit in this many bytes.
_EXPANDED_BYTES = 256 << 20


class MLACall(NamedTuple):
    """The arguments of `ops.mla_attention`."""

    out: Tensor
    log_sum_exp: Tensor | None
    query: Tensor
    query_rope: Tensor
    key_cache: Tensor
    value_cache: Tensor
    token_scales: Tensor | None
    channel_scales: Tensor | None
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    absorb: PackedWeight
    key_up: PackedWeight
    value_up: PackedWeight
    kv_lora_rank: int
    scale: float
    expand_threshold: int
    causal: bool

    @property
    def requests(self) -> RequestBatch:
        """The step's requests: query offsets, sequence lengths and block table."""
        return RequestBatch(self.query_start_loc, self.seq_lens, self.block_table)


def why_unfused(call: MLACall) -> str | None:
    """Return why the vendor's fused attention cannot run this MLA call, or None if it can."""
    if (call.kv_lora_rank, call.query_rope.shape[-1]) == _FUSED_HEAD_SIZES and call.query.shape[
        1
    ] <= _MAX_HEADS:
        return None
    return f"the fused attention takes only latents of 512 + 64 and up to {_MAX_HEADS} heads"


@dataclass(frozen=True)
class MLAAttention:
    """Runs `ops.mla_attention` on the vendor's fused attention. `mask` is the causal mask."""

    launcher: AttentionLauncher
    mask: Tensor

    def __call__(self, call: MLACall) -> None:
        max_query_len = _MAX_ABSORBED_QUERY_LEN if call.causal and call.log_sum_exp is None else 1
        for run in nonempty_runs(call, max_query_len, self.launcher):
            (self._absorbed if run.is_short else self._expanded)(call, run)

    def _absorbed(self, call: MLACall, run: RequestRun) -> None:
        """MLA's decode path: take the queries into the latent space, and attend to the blocks."""
        num_heads = call.query.shape[1]
        # The operator needs the number of heads to be a power of two.
        padding = (1 << (num_heads - 1).bit_length()) - num_heads
        queries = linear_by_head(call.query[run.tokens], call.absorb), call.query_rope[run.tokens]
        query, query_rope = (
            functional.pad(x, (0, 0, 0, padding)) if padding else x for x in queries
        )
        latents, key_rope = (
            cache.view(len(cache), 1, -1, cache.shape[-1])
            for cache in (call.key_cache, call.value_cache)
        )
        static_args = tnd_arguments(self.mask) | {
            "query": query,
            "query_rope": query_rope,
            "key": latents,
            "key_rope": key_rope,
            "value": latents,
            "block_size": latents.shape[2],
            "num_query_heads": num_heads + padding,
            "num_key_value_heads": 1,
            "softmax_scale": call.scale,
            "return_softmax_lse": call.log_sum_exp is not None,
        }
        latent_out, lse = self.launcher.attention(
            static_args, partial(call.requests.tnd_lengths, run)
        )
        call.out[run.tokens] = linear_by_head(latent_out[:, :num_heads], call.value_up)
        if call.log_sum_exp is not None:
            call.log_sum_exp[run.tokens] = lse[:, :num_heads, 0]

    def _expanded(self, call: MLACall, run: RequestRun) -> None:
        """MLA's prefill path: project one request's latents to keys and values, and attend."""
        seq_len = int(call.seq_lens[run.requests.start])
        blocks = call.block_table[run.requests.start, : -(-seq_len // call.key_cache.shape[1])]
        latents = gather_blocks(call.key_cache, blocks)[:seq_len, 0]
        key_rope = gather_blocks(call.value_cache, blocks)[:seq_len]
        query = torch.cat((call.query[run.tokens], call.query_rope[run.tokens]), dim=-1)
        heads_per_chunk = max(1, _EXPANDED_BYTES // (seq_len * query.shape[-1] * query.itemsize))
        for first in range(0, query.shape[1], heads_per_chunk):
            heads = slice(first, first + heads_per_chunk)
            keys, values = (
                functional.linear(latents, stack.mT.flatten(0, 1)).view(seq_len, len(stack), -1)
                for stack in (call.key_up.data[heads], call.value_up.data[heads])
            )
            keys = torch.cat((keys, key_rope.expand(-1, keys.shape[1], -1)), dim=-1)
            mask = self.mask if call.causal else None
            out, lse = attend_unpaged(mask, query[:, heads], keys, values, call.scale)
            call.out[run.tokens, heads] = out
            if call.log_sum_exp is not None:
                call.log_sum_exp[run.tokens, heads] = lse
