"""MLA on Ascend: absorbed for decode and other short queries, and expanded for prefill."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.attention import nonempty_runs, tnd_arguments
from vllm_piton.devices.ascend.attention_runs import RequestBatch, RequestRun
from vllm_piton.devices.ascend.attention_tasks import Arguments, AttentionLauncher
from vllm_piton.devices.ascend.chips import TILE
from vllm_piton.devices.ascend.kv_sizes import MLA_HEAD_SIZES
from vllm_piton.devices.ascend.prompt_attention import (
    attend_prompts,
    gather_slots,
    is_packable,
    locate_prompts,
)
from vllm_piton.ops import PackedWeight

# The vendor's MLA decode kernel takes up to this many query tokens for each request.
_MAX_ABSORBED_QUERY_LEN = 16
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

    @classmethod
    def after_prologue(cls, query: Tensor, query_rope: Tensor, *args: Any) -> "MLACall":
        """Describe a call of `fused_ops.mla_after_prologue`, with a new tensor for its output."""
        key_cache, value_cache, *lookup_and_weights, scale, causal = args
        out = query.new_empty(*query.shape[:2], lookup_and_weights[-1].data.shape[-1])
        cache, options = (key_cache, value_cache, None, None), (MLA_HEAD_SIZES[0], scale, 0, causal)
        return cls._make((out, None, query, query_rope, *cache, *lookup_and_weights, *options))

    @property
    def requests(self) -> RequestBatch:
        """The step's requests: query offsets, sequence lengths and block table."""
        return RequestBatch(self.query_start_loc, self.seq_lens, self.block_table)


def why_unfused(call: MLACall) -> str | None:
    """Return why the vendor's fused attention cannot run this MLA call, or None if it can."""
    head_sizes = call.kv_lora_rank, call.query_rope.shape[-1]
    if head_sizes != MLA_HEAD_SIZES or call.query.shape[1] > _MAX_HEADS:
        return f"the fused attention takes only latents of 512 + 64 and up to {_MAX_HEADS} heads"
    if call.query.shape[2] % TILE or call.out.shape[2] % TILE:
        return f"the GEMM by head takes only head sizes that are multiples of {TILE}"
    return None


def max_absorbed_query_len(call: MLACall) -> int:
    """Return the longest query that can share the absorbed call, and so run in an ACL graph."""
    return _MAX_ABSORBED_QUERY_LEN if call.causal and call.log_sum_exp is None else 1


def _longest_queries(requests: RequestBatch, run: RequestRun, query_len: int) -> list[Arguments]:
    """Return FIA's lengths if the run's tokens were requests of `query_len` tokens each."""
    num_tokens = run.tokens.stop - run.tokens.start
    ends = [*range(query_len, num_tokens, query_len), num_tokens]
    lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": [query_len] * len(ends)}
    return [lengths | {"block_table": requests.block_table[: len(ends)]}]


@dataclass(frozen=True)
class MLAAttention:
    """Runs `ops.mla_attention` on the vendor's fused attention. `mask` is the causal mask.

    `query_rope` must be in the KV cache's order, as `split_pairs` gives it.
    """

    launcher: AttentionLauncher
    mask: Tensor

    def __call__(self, call: MLACall) -> Tensor:
        """Return the output. That is `call.out`, unless one absorbed call has all the tokens."""
        for run in nonempty_runs(call, max_absorbed_query_len(call), self.launcher):
            if not run.is_short:
                self._expanded(call, run)
                continue
            out = self._absorbed(call, run)
            if len(out) == len(call.out) and call.log_sum_exp is None:
                return out
            call.out[run.tokens] = out
        return call.out

    def _absorbed(self, call: MLACall, run: RequestRun) -> Tensor:
        """MLA's decode path: take the queries into the latent space, and attend to the blocks."""
        num_heads = call.query.shape[1]
        # The operator needs the number of heads to be a power of two.
        padding = (1 << (num_heads - 1).bit_length()) - num_heads
        absorbed = torch_npu.npu_transpose_batchmatmul(
            call.query[run.tokens], call.absorb.data, perm_x1=(1, 0, 2), perm_y=(1, 0, 2)
        )
        query, query_rope = (
            functional.pad(x, (0, 0, 0, padding)) if padding else x
            for x in (absorbed, call.query_rope[run.tokens])
        )
        latents, key_rope = (
            cache.view(len(cache), 1, -1, cache.shape[-1])
            for cache in (call.key_cache, call.value_cache)
        )
        fixed = tnd_arguments(self.mask) | {
            # The output has the heads first, as the GEMM by head takes it.
            "input_layout": "TND_NTD",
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
            fixed,
            partial(self.launcher.copies.per_step, RequestBatch.tnd_lengths, call.requests, run),
            extremes=partial(_longest_queries, call.requests, run, max_absorbed_query_len(call)),
        )
        if call.log_sum_exp is not None:
            call.log_sum_exp[run.tokens] = lse[:, :num_heads, 0]
        return torch_npu.npu_transpose_batchmatmul(
            latent_out[:num_heads], call.value_up.data, perm_y=(1, 0, 2)
        )

    def _expanded(self, call: MLACall, run: RequestRun) -> None:
        """MLA's prefill path: project the prompts' latents to keys and values, and attend."""
        copies, block_size = self.launcher.copies, call.key_cache.shape[1]
        head_size = call.query.shape[2] + call.query_rope.shape[2]
        is_padded = not is_packable(head_size, call.out.shape[2], call.query.dtype)
        prompts = copies.per_step(
            locate_prompts, copies, call.requests, run, block_size, 0, is_padded
        )
        assert prompts.slots is not None
        latents = gather_slots(call.key_cache, prompts.slots)[:, 0]
        key_rope = gather_slots(call.value_cache, prompts.slots)
        heads_per_chunk = max(1, _EXPANDED_BYTES // (len(latents) * head_size * latents.itemsize))
        mask = self.mask if call.causal else None
        for first in range(0, call.query.shape[1], heads_per_chunk):
            heads = slice(first, first + heads_per_chunk)
            query = torch.cat([x[run.tokens, heads] for x in (call.query, call.query_rope)], dim=-1)
            keys, values = (
                functional.linear(latents, stack.mT.flatten(0, 1)).unflatten(1, (len(stack), -1))
                for stack in (call.key_up.data[heads], call.value_up.data[heads])
            )
            keys = torch.cat((keys, key_rope.expand(-1, keys.shape[1], -1)), dim=-1)
            out, lse = attend_prompts(prompts, mask, query, keys, values, call.scale)
            call.out[run.tokens, heads] = out
            if call.log_sum_exp is not None:
                call.log_sum_exp[run.tokens, heads] = lse
