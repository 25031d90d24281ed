"""Multi-head latent attention: absorbed for requests of a few rows, and expanded for the others."""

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

# The absorbed form is the vendor's for decoding, with up to this many rows a request.
_ABSORBED_ROWS = 16
_WIDTHS = 512, 64
_MOST_HEADS = 128
# A long context is expanded for as many heads at a time as fit in this.
_EXPANDED_BYTES = 256 << 20


class MLACall(NamedTuple):
    """The arguments of `ops.latent_attention`."""

    out: Tensor
    log_sum_exp: Tensor | None
    query: Tensor
    rotary_query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    token_scales: Tensor | None
    channel_scales: Tensor | None
    query_starts: Tensor
    seq_lens: Tensor
    block_table: Tensor
    absorb: PackedWeight
    key_up: PackedWeight
    value_up: PackedWeight
    latent: int
    scale: float
    expand_from: int
    causal: bool

    @property
    def requests(self) -> RequestBatch:
        return RequestBatch(self.query_starts, self.seq_lens, self.block_table)


def why_unfused(call: MLACall) -> str | None:
    if (call.latent, call.rotary_query.shape[-1]) == _WIDTHS and call.query.shape[1] <= _MOST_HEADS:
        return None
    return f"the fused attention takes only latents of 512 + 64 and up to {_MOST_HEADS} heads"


@dataclass(frozen=True)
class MLAAttention:
    issuer: AttentionLauncher
    mask: Tensor

    def __call__(self, call: MLACall) -> None:
        most_rows = _ABSORBED_ROWS if call.causal and call.log_sum_exp is None else 1
        for run in nonempty_runs(call, most_rows, self.issuer):
            (self._absorbed if run.is_short else self._expanded)(call, run)

    def _absorbed(self, call: MLACall, run: RequestRun) -> None:
        heads = call.query.shape[1]
        # The operator takes a power of two.
        padding = (1 << (heads - 1).bit_length()) - heads
        queries = linear_by_head(call.query[run.tokens], call.absorb), call.rotary_query[run.tokens]
        query, rotary = (functional.pad(x, (0, 0, 0, padding)) if padding else x for x in queries)
        latents, rotary_keys = (
            cache.view(len(cache), 1, -1, cache.shape[-1])
            for cache in (call.key_cache, call.value_cache)
        )
        fixed = tnd_arguments(self.mask) | {
            "query": query,
            "query_rope": rotary,
            "key": latents,
            "key_rope": rotary_keys,
            "value": latents,
            "block_size": latents.shape[2],
            "num_query_heads": heads + padding,
            "num_key_value_heads": 1,
            "softmax_scale": call.scale,
            "return_softmax_lse": call.log_sum_exp is not None,
        }
        mixed, sums = self.issuer.attention(fixed, partial(call.requests.tnd_lengths, run))
        call.out[run.tokens] = linear_by_head(mixed[:, :heads], call.value_up)
        if call.log_sum_exp is not None:
            call.log_sum_exp[run.tokens] = sums[:, :heads, 0]

    def _expanded(self, call: MLACall, run: RequestRun) -> None:
        length = int(call.seq_lens[run.requests.start])
        blocks = call.block_table[run.requests.start, : -(-length // call.key_cache.shape[1])]
        latents = gather_blocks(call.key_cache, blocks)[:length, 0]
        rotary = gather_blocks(call.value_cache, blocks)[:length]
        query = torch.cat((call.query[run.tokens], call.rotary_query[run.tokens]), dim=-1)
        count = max(1, _EXPANDED_BYTES // (length * query.shape[-1] * query.itemsize))
        for first in range(0, query.shape[1], count):
            heads = slice(first, first + count)
            keys, values = (
                functional.linear(latents, stack.mT.flatten(0, 1)).view(length, len(stack), -1)
                for stack in (call.key_up.data[heads], call.value_up.data[heads])
            )
            keys = torch.cat((keys, rotary.expand(-1, keys.shape[1], -1)), dim=-1)
            mask = self.mask if call.causal else None
            out, sums = attend_unpaged(mask, query[:, heads], keys, values, call.scale)
            call.out[run.tokens, heads] = out
            if call.log_sum_exp is not None:
                call.log_sum_exp[run.tokens, heads] = sums
