"""Paged attention (MHA and GQA) on FIA, the vendor's `npu_fused_infer_attention_score_v2`.

FIA's TND layout packs requests of any length, but it supports few head sizes, no int8 KV cache, and
no sliding window for a one-token query. So there are three paths:
- packed: all requests in one TND call.
- decode: all one-token requests in one BSH call.
- gathered: the longer requests in one call, on a contiguous copy of their context.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_piton.devices.ascend.attention_runs import BlockLimit, RequestBatch, RequestRun
from vllm_piton.devices.ascend.attention_tasks import Arguments, AttentionLauncher
from vllm_piton.devices.ascend.per_step import PerStep
from vllm_piton.devices.ascend.prompt_attention import (
    CAUSAL,
    MAX_SHARED_CONTEXT,
    UNMASKED,
    attend_prompts,
    gather_slots,
    locate_prompts,
)
from vllm_piton.devices.ascend.write_kv_cache import scale_indices

ANY_QUERY_LEN = 2**31
_MASK_SIDE = 2048
# Values of FIA's `key_quant_mode` and `value_quant_mode`.
_BY_CHANNEL, _BY_PAGED_TOKEN_AND_HEAD = 0, 5


class AttentionCall(NamedTuple):
    """The arguments of `ops.paged_attention`."""

    out: Tensor
    log_sum_exp: Tensor | None
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    token_scales: Tensor | None
    channel_scales: Tensor | None
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    scale: float
    window: int
    soft_cap: float
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    causal: bool

    @property
    def requests(self) -> RequestBatch:
        """The call's query starts, sequence lengths and block table."""
        return RequestBatch(self.query_start_loc, self.seq_lens, self.block_table)

    @property
    def needs_lse(self) -> bool:
        """Whether FIA must return the log-sum-exp, for the caller or for attention sinks."""
        return self.log_sum_exp is not None or self.sinks is not None


def causal_mask(device: torch.device) -> Tensor:
    """Return the fixed 2048 x 2048 int8 mask that FIA takes for causal attention of any length."""
    return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8).triu(1).to(device)


def why_unfused(call: AttentionCall) -> str | None:
    """Return why FIA cannot run this call, or None if it can."""
    num_heads, head_size = call.query.shape[1:]
    multiple = 16 if call.key_cache.is_floating_point() else 32
    reasons = {
        "soft cap": call.soft_cap,
        "ALiBi": call.alibi_slopes is not None,
        f"head size {head_size}": head_size % multiple or head_size > 512,
        "V head size that differs from K's": call.value_cache.shape[-1] != head_size,
        "support for this many query heads": num_heads > min(256, 64 * call.key_cache.shape[2]),
    }
    return next(
        (f"the fused attention has no {what}" for what, applies in reasons.items() if applies), None
    )


def max_batched_query_len(call: AttentionCall) -> int:
    """Return the longest query that can share an FIA call, and so run in an ACL graph."""
    num_heads, head_size = call.query.shape[1:]
    fits = head_size == 128 or (head_size == 64 and num_heads == call.key_cache.shape[2])
    plain = not call.window and call.log_sum_exp is None
    return ANY_QUERY_LEN if fits and plain and call.key_cache.is_floating_point() else 1


def block_limit(call: AttentionCall) -> BlockLimit | None:
    """Return the limit on referenced blocks for the packed path. CANN checks it nowhere else."""
    return BlockLimit(*call.key_cache.shape[:2]) if max_batched_query_len(call) > 1 else None


def _is_empty(launcher: AttentionLauncher, requests: RequestBatch, run: RequestRun) -> Tensor:
    return (launcher.lengths_on_device(requests.seq_lens[run.requests]) == 0)[:, None]


def nonempty_runs(
    call: Any, max_query_len: int, launcher: AttentionLauncher, limit: BlockLimit | None = None
) -> Iterator[RequestRun]:
    """Yield the runs of an attention call to compute, and fix up tokens that have no keys.

    Their output is 0, and their log-sum-exp minus infinity. The vendor does not document the result
    for an empty context, so in a short run such a token is given one key, and is fixed afterwards.
    """
    per_step, requests = launcher.copies.per_step, call.requests
    bounds = max_query_len, limit, MAX_SHARED_CONTEXT
    for run in per_step(RequestBatch.runs, requests, len(call.query), *bounds):
        if run.is_empty:
            call.out[run.tokens].zero_()
            if call.log_sum_exp is not None:
                call.log_sum_exp[run.tokens].fill_(-torch.inf)
            continue
        yield run
        if call.log_sum_exp is not None and run.is_short:
            is_empty = per_step(_is_empty, launcher, requests, run)
            call.out[run.tokens].masked_fill_(is_empty[..., None], 0)
            call.log_sum_exp[run.tokens].masked_fill_(is_empty, -torch.inf)


def tnd_arguments(mask: Tensor | None) -> Arguments:
    """Return FIA's arguments for the TND layout: causal with `mask`, and unmasked without."""
    mode = UNMASKED if mask is None else CAUSAL
    return {"input_layout": "TND", "sparse_mode": mode, "atten_mask": mask}


def _paged_arguments(call: AttentionCall) -> Arguments:
    return {
        "key": call.key_cache.flatten(2),
        "value": call.value_cache.flatten(2),
        "block_size": call.key_cache.shape[1],
        "num_query_heads": call.query.shape[1],
        "num_key_value_heads": call.key_cache.shape[2],
        "softmax_scale": call.scale,
        "return_softmax_lse": call.needs_lse,
    }


def _dequant_arguments(call: AttentionCall) -> Arguments:
    if call.token_scales is not None:
        key, value = call.token_scales.permute(3, 0, 2, 1)
        mode, offsets = _BY_PAGED_TOKEN_AND_HEAD, {}
    elif call.channel_scales is not None:
        halves = call.channel_scales.to(call.query.dtype).chunk(2, dim=-1)
        (key, key_zero), (value, value_zero) = (half.reshape(2, 1, -1) for half in halves)
        mode = _BY_CHANNEL
        offsets = {"dequant_offset_key": -key_zero, "dequant_offset_value": -value_zero}
    else:
        return {}
    modes = {"key_quant_mode": mode, "value_quant_mode": mode}
    return {"dequant_scale_key": key, "dequant_scale_value": value} | modes | offsets


def decode_arguments(call: AttentionCall, tokens: slice, requests: slice) -> Arguments:
    """Return FIA's arguments, except the lengths, for `requests` of one of the `tokens` each."""
    fixed = _paged_arguments(call) | _dequant_arguments(call) | {"input_layout": "BSH"}
    query = call.query[tokens].flatten(1)[:, None]
    return fixed | {"query": query, "block_table": call.block_table[requests]}


def _gather_context(call: AttentionCall, slots: Tensor, per_step: PerStep) -> list[Tensor]:
    """Return K and V at `slots`, dequantized to the query's dtype."""
    kv = [gather_slots(cache, slots) for cache in (call.key_cache, call.value_cache)]
    if call.token_scales is not None:
        # Index in storage order, or torch_npu would first copy the whole scale table.
        tables = call.token_scales.permute(3, 0, 2, 1)
        indices = per_step(scale_indices, slots, *tables.shape[2:])
        scales = tables.flatten(1).index_select(1, indices).view(2, len(slots), -1, 1)
        kv = [quantized * scale for quantized, scale in zip(kv, scales, strict=True)]
    elif call.channel_scales is not None:
        halves = call.channel_scales.chunk(2, dim=-1)
        kv = [
            (quantized - zero) * scale for quantized, (scale, zero) in zip(kv, halves, strict=True)
        ]
    return [x.to(call.query.dtype) for x in kv]


def _windowed(
    launcher: AttentionLauncher, requests: RequestBatch, run: RequestRun, window: int, size: int
) -> Arguments:
    """Start each block table at the window's first block of `size`, and mask its older tokens."""
    table, num_blocks = requests.block_table[run.requests], window // size + 2
    seq_lens = launcher.lengths_on_device(requests.seq_lens[run.requests])
    first = (seq_lens[:, None] - window).clamp(min=0)
    tokens = torch.arange(num_blocks * size, dtype=torch.int32, device=table.device)
    columns = (first // size + tokens[:num_blocks]).clamp(max=table.shape[1] - 1)
    return {"block_table": table.gather(1, columns.long()), "atten_mask": tokens < first % size}


def _decode_lengths(requests: RequestBatch, run: RequestRun, window: int, size: int) -> Arguments:
    seq_lens = requests.seq_lens.numpy()[run.requests]
    skipped = (seq_lens - window).clip(min=0) // size * size if window else 0
    return {"actual_seq_kvlen": (seq_lens - skipped).clip(min=1).tolist()}


@dataclass(frozen=True)
class FusedAttention:
    """The `ops.paged_attention` kernel for chips that have FIA. `mask` is from `causal_mask`."""

    launcher: AttentionLauncher
    mask: Tensor

    def __call__(self, call: AttentionCall) -> None:
        max_query_len = max_batched_query_len(call)
        for run in nonempty_runs(call, max_query_len, self.launcher, block_limit(call)):
            short_path = self._packed if max_query_len > 1 else self._decode
            out = call.out[run.tokens]
            lse = (short_path if run.is_short else self._gathered)(call, run, out)
            if call.needs_lse:
                lse = lse.reshape(out.shape[:2])
            if call.sinks is not None:
                total = torch.logaddexp(lse, call.sinks.float())
                out.mul_((lse - total).exp()[..., None])
                lse = total
            if call.log_sum_exp is not None:
                call.log_sum_exp[run.tokens] = lse

    # Each path writes a run's output to `out`, and returns its log-sum-exp.

    def _packed(self, call: AttentionCall, run: RequestRun, out: Tensor) -> Tensor:
        layout = tnd_arguments(self.mask if call.causal else None)
        fixed = _paged_arguments(call) | layout | {"query": call.query[run.tokens]}
        per_step = self.launcher.copies.per_step
        varying = partial(per_step, RequestBatch.tnd_lengths, call.requests, run)
        return self.launcher.attention(fixed, varying, out)[1]

    def _decode(self, call: AttentionCall, run: RequestRun, out: Tensor) -> Tensor:
        per_step = self.launcher.copies.per_step
        where = call.requests, run, call.window, call.key_cache.shape[1]
        fixed = decode_arguments(call, run.tokens, run.requests)
        if call.window:
            fixed |= per_step(_windowed, self.launcher, *where)
        return self.launcher.attention(fixed, partial(per_step, _decode_lengths, *where), out)[1]

    def _gathered(self, call: AttentionCall, run: RequestRun, out: Tensor) -> Tensor:
        copies, block_size = self.launcher.copies, call.key_cache.shape[1]
        prompts = copies.per_step(
            locate_prompts, copies, call.requests, run, block_size, call.window, True
        )
        assert prompts.slots is not None
        key, value = _gather_context(call, prompts.slots, copies.per_step)
        ahead = 0 if call.causal else max(prompts.query_lens)
        band = (call.window - 1, ahead) if call.window else None
        mask = self.mask if call.causal or band else None
        result, lse = attend_prompts(
            prompts, mask, call.query[run.tokens], key, value, call.scale, band
        )
        out.copy_(result)
        return lse
