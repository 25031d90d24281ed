"""Paged attention (MHA and GQA) on FIA, the vendor's `npu_fused_infer_attention_score_v2`.

FIA's TND layout packs requests of any length, but it supports few head sizes, no int8 KV cache, and
no sliding window for a one-token query. So there are three paths:
- packed: all requests in one TND call.
- decode: all one-token requests in one BSH call.
- gathered: one longer request per call, on a contiguous copy of its context.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.attention_runs import BlockLimit, RequestBatch, RequestRun
from vllm_piton.devices.ascend.attention_tasks import Arguments, AttentionLauncher

ANY_QUERY_LEN = 2**31
_MASK_SIDE = 2048
# Values of FIA's `sparse_mode`.
_UNMASKED, _CAUSAL, _BAND = 0, 3, 4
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


def attend_unpaged(
    mask: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    band: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend one multi-token request to contiguous K and V. Return the output and log-sum-exp.

    Inputs and output are [num_tokens, num_heads, head_size]. With `mask` from `causal_mask`,
    attention is causal, or limited to a `band` of (keys before, keys after) x query token.
    """
    attend = partial(
        torch_npu.npu_fused_infer_attention_score_v2,
        atten_mask=mask,
        num_query_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        softmax_scale=scale,
        return_softmax_lse=True,
        **{"sparse_mode": _BAND, "pre_tokens": band[0], "next_tokens": band[1]}
        if band
        else {"sparse_mode": _UNMASKED if mask is None else _CAUSAL},
    )
    head_sizes = query.shape[-1], value.shape[-1]
    # CANN builds its TND kernel for these head sizes only in bfloat16.
    if head_sizes == (192, 128) and query.dtype == torch.bfloat16:
        inputs = (x.contiguous() for x in (query, key, value))
        length_args = {"actual_seq_qlen": [len(query)], "actual_seq_kvlen": [len(key)]}
        out, lse = attend(*inputs, input_layout="TND", **length_args)
        return out, lse[..., 0]
    # The other layouts need one head size for Q, K and V.
    head_size = max(head_sizes) + -max(head_sizes) % 16
    inputs = (functional.pad(x, (0, head_size - x.shape[-1]))[None] for x in (query, key, value))
    out, lse = attend(*(x.contiguous() for x in inputs), input_layout="BSND")
    return out[0, ..., : head_sizes[1]], lse[0, ..., 0].T


def nonempty_runs(
    call: Any, max_query_len: int, launcher: AttentionLauncher, limit: BlockLimit | None = None
) -> Iterator[RequestRun]:
    """Yield the runs of an attention call to compute, and fix up tokens that have no keys.

    The vendor does not document the result for an empty context. So in a short run such a token is
    given one key, and afterwards its output is set to 0 and its log-sum-exp to minus infinity.
    """
    for run in call.requests.runs(len(call.query), max_query_len, limit):
        seq_lens = call.seq_lens[run.requests]
        if run.is_short or seq_lens.item():
            yield run
        if call.log_sum_exp is not None and (run.is_short or not seq_lens.item()):
            empty = (launcher.lengths_on_device(seq_lens, call.out.device) == 0)[:, None]
            call.out[run.tokens].masked_fill_(empty[..., None], 0)
            call.log_sum_exp[run.tokens].masked_fill_(empty, -torch.inf)


def tnd_arguments(mask: Tensor | None) -> Arguments:
    """Return FIA's arguments for the TND layout: causal with `mask`, and unmasked without."""
    mode = _UNMASKED if mask is None else _CAUSAL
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


def gather_blocks(kv_cache: Tensor, block_ids: Tensor) -> Tensor:
    """Copy the given blocks of a K or V cache into [num_tokens, num_kv_heads, head_size]."""
    return kv_cache.index_select(0, block_ids).flatten(0, 1)


def _gather_context(call: AttentionCall, block_ids: Tensor, tokens: slice) -> list[Tensor]:
    """Return K and V for `tokens` within these blocks, dequantized to the query's dtype."""
    kv = [gather_blocks(cache, block_ids)[tokens] for cache in (call.key_cache, call.value_cache)]
    if call.token_scales is not None:
        # Index in storage order, or torch_npu would first copy the whole scale table.
        block_scales = call.token_scales.permute(3, 0, 2, 1).index_select(1, block_ids)
        scales = block_scales.mT.flatten(1, 2)[:, tokens, :, None]
        kv = [quantized * scale for quantized, scale in zip(kv, scales, strict=True)]
    elif call.channel_scales is not None:
        halves = call.channel_scales.chunk(2, dim=-1)
        kv = [
            (quantized - zero) * scale for quantized, (scale, zero) in zip(kv, halves, strict=True)
        ]
    return [x.to(call.query.dtype) for x in kv]


@dataclass(frozen=True)
class FusedAttention:
    """The `ops.paged_attention` kernel for chips that have FIA. `mask` is from `causal_mask`."""

    launcher: AttentionLauncher
    mask: Tensor

    def __call__(self, call: AttentionCall) -> None:
        max_query_len = max_batched_query_len(call)
        for run in nonempty_runs(call, max_query_len, self.launcher, block_limit(call)):
            short_path = self._packed if max_query_len > 1 else self._decode
            out, lse = (short_path if run.is_short else self._gathered)(call, run)
            out = out.reshape(-1, *call.out.shape[1:])
            if call.needs_lse:
                lse = lse.reshape(out.shape[:2])
            if call.sinks is not None:
                total = torch.logaddexp(lse, call.sinks.float())
                out, lse = out * (lse - total).exp()[..., None], total
            call.out[run.tokens] = out
            if call.log_sum_exp is not None:
                call.log_sum_exp[run.tokens] = lse

    def _packed(self, call: AttentionCall, run: RequestRun) -> tuple[Tensor, ...]:
        layout = tnd_arguments(self.mask if call.causal else None)
        fixed = _paged_arguments(call) | layout | {"query": call.query[run.tokens]}
        return self.launcher.attention(fixed, partial(call.requests.tnd_lengths, run))

    def _decode(self, call: AttentionCall, run: RequestRun) -> tuple[Tensor, ...]:
        seq_lens, table = call.seq_lens[run.requests], call.block_table[run.requests]
        block_size, window = call.key_cache.shape[1], call.window
        fixed = _paged_arguments(call) | _dequant_arguments(call) | {"input_layout": "BSH"}
        fixed["query"] = call.query[run.tokens].flatten(1)[:, None]
        if window:
            # Start each block table at the window's first block, and mask that block's older
            # tokens.
            first = (
                self.launcher.lengths_on_device(seq_lens, table.device)[:, None] - window
            ).clamp(min=0)
            tokens = torch.arange((window // block_size + 2) * block_size, device=table.device)
            columns = first // block_size + tokens[: window // block_size + 2]
            table = table.gather(1, columns.clamp(max=table.shape[1] - 1))
            fixed["atten_mask"] = tokens < first % block_size

        def varying() -> Arguments:
            skipped = (seq_lens - window).clamp(min=0) // block_size * block_size if window else 0
            return {"actual_seq_kvlen": (seq_lens - skipped).clamp(min=1).tolist()}

        return self.launcher.attention(fixed | {"block_table": table}, varying)

    def _gathered(self, call: AttentionCall, run: RequestRun) -> tuple[Tensor, ...]:
        query, block_size = call.query[run.tokens], call.key_cache.shape[1]
        length = int(call.seq_lens[run.requests.start])
        first = max(0, length - len(query) + 1 - call.window) if call.window else 0
        blocks = call.block_table[
            run.requests.start, first // block_size : -(-length // block_size)
        ]
        key, value = _gather_context(
            call, blocks, slice(first % block_size, first % block_size + length - first)
        )
        band = (call.window - 1, 0 if call.causal else len(query)) if call.window else None
        mask = self.mask if call.causal or band else None
        return attend_unpaged(mask, query, key, value, call.scale, band)
