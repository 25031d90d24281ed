"""Attention over the paged cache, on the vendor's fused operator.

It has three forms, since the layout that packs requests of any length takes few head widths, no
int8 cache and, for a request of one row, no window:
- packed: every request in one call.
- by row: requests of one row, in one call.
- gathered: one longer request, on a copy of its context.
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
_UNMASKED, _CAUSAL, _BAND = 0, 3, 4
# The quantization modes of keys and values.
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
    query_starts: Tensor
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
        return RequestBatch(self.query_starts, self.seq_lens, self.block_table)

    @property
    def needs_lse(self) -> bool:
        return self.log_sum_exp is not None or self.sinks is not None


def causal_mask(device: torch.device) -> Tensor:
    """The one mask that stands for causal attention of any length."""
    return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8).triu(1).to(device)


def why_unfused(call: AttentionCall) -> str | None:
    heads, width = call.query.shape[1:]
    multiple = 16 if call.key_cache.is_floating_point() else 32
    reasons = {
        "soft cap": call.soft_cap,
        "ALiBi": call.alibi_slopes is not None,
        f"heads of width {width}": width % multiple or width > 512,
        "values of another width than the keys": call.value_cache.shape[-1] != width,
        "group of so many heads": heads > min(256, 64 * call.key_cache.shape[2]),
    }
    return next((f"the fused attention has no {what}" for what, it in reasons.items() if it), None)


def max_batched_query_len(call: AttentionCall) -> int:
    """Requests of up to this many rows share a call, and so can be replayed."""
    heads, width = call.query.shape[1:]
    fits = width == 128 or (width == 64 and heads == call.key_cache.shape[2])
    plain = not call.window and call.log_sum_exp is None
    return ANY_QUERY_LEN if fits and plain and call.key_cache.is_floating_point() else 1


def block_limit(call: AttentionCall) -> BlockLimit | None:
    """The limit of the packed form. CANN checks it in no other."""
    return BlockLimit(*call.key_cache.shape[:2]) if max_batched_query_len(call) > 1 else None


def attend_unpaged(
    mask: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    band: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp of one request of several rows, all [tokens, heads, width].

    With the causal mask it is causal, or sees a `band` of so many keys before and after its own.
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
    widths = query.shape[-1], value.shape[-1]
    # CANN's packed kernel for these widths is built for bfloat16 alone.
    if widths == (192, 128) and query.dtype == torch.bfloat16:
        inputs = (each.contiguous() for each in (query, key, value))
        lengths = {"actual_seq_qlen": [len(query)], "actual_seq_kvlen": [len(key)]}
        out, sums = attend(*inputs, input_layout="TND", **lengths)
        return out, sums[..., 0]
    # The other layouts take one width for all three.
    width = max(widths) + -max(widths) % 16
    inputs = (functional.pad(x, (0, width - x.shape[-1]))[None] for x in (query, key, value))
    out, sums = attend(*(each.contiguous() for each in inputs), input_layout="BSND")
    return out[0, ..., : widths[1]], sums[0, ..., 0].T


def nonempty_runs(
    call: Any, most_rows: int, issuer: AttentionLauncher, limit: BlockLimit | None = None
) -> Iterator[RequestRun]:
    """Those of an attention's call that must be computed. It fills in the rows that see nothing.

    The vendor's pages do not say what such a row gets, so in a short run it is given one key.
    """
    for run in call.requests.runs(len(call.query), most_rows, limit):
        lengths = call.seq_lens[run.requests]
        if run.is_short or lengths.item():
            yield run
        if call.log_sum_exp is not None and (run.is_short or not lengths.item()):
            empty = (issuer.lengths_on_device(lengths, call.out.device) == 0)[:, None]
            call.out[run.tokens].masked_fill_(empty[..., None], 0)
            call.log_sum_exp[run.tokens].masked_fill_(empty, -torch.inf)


def tnd_arguments(mask: Tensor | None) -> Arguments:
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


def gather_blocks(cache: Tensor, blocks: Tensor) -> Tensor:
    return cache.index_select(0, blocks).flatten(0, 1)


def _gather_context(call: AttentionCall, blocks: Tensor, tokens: slice) -> list[Tensor]:
    """The keys and the values in these blocks, in the query's type."""
    both = [gather_blocks(cache, blocks)[tokens] for cache in (call.key_cache, call.value_cache)]
    if call.token_scales is not None:
        # Picked in the order in which they lie, or the whole table would be copied first.
        picked = call.token_scales.permute(3, 0, 2, 1).index_select(1, blocks)
        scales = picked.mT.flatten(1, 2)[:, tokens, :, None]
        both = [codes * own for codes, own in zip(both, scales, strict=True)]
    elif call.channel_scales is not None:
        halves = call.channel_scales.chunk(2, dim=-1)
        both = [(codes - zero) * own for codes, (own, zero) in zip(both, halves, strict=True)]
    return [each.to(call.query.dtype) for each in both]


@dataclass(frozen=True)
class FusedAttention:
    issuer: AttentionLauncher
    mask: Tensor

    def __call__(self, call: AttentionCall) -> None:
        most_rows = max_batched_query_len(call)
        for run in nonempty_runs(call, most_rows, self.issuer, block_limit(call)):
            form = self._packed if most_rows > 1 else self._decode
            out, sums = (form if run.is_short else self._gathered)(call, run)
            out = out.reshape(-1, *call.out.shape[1:])
            if call.needs_lse:
                sums = sums.reshape(out.shape[:2])
            if call.sinks is not None:
                total = torch.logaddexp(sums, call.sinks.float())
                out, sums = out * (sums - total).exp()[..., None], total
            call.out[run.tokens] = out
            if call.log_sum_exp is not None:
                call.log_sum_exp[run.tokens] = sums

    def _packed(self, call: AttentionCall, run: RequestRun) -> tuple[Tensor, ...]:
        layout = tnd_arguments(self.mask if call.causal else None)
        fixed = _paged_arguments(call) | layout | {"query": call.query[run.tokens]}
        return self.issuer.attention(fixed, partial(call.requests.tnd_lengths, run))

    def _decode(self, call: AttentionCall, run: RequestRun) -> tuple[Tensor, ...]:
        lengths, table = call.seq_lens[run.requests], call.block_table[run.requests]
        size, window = call.key_cache.shape[1], call.window
        fixed = _paged_arguments(call) | _dequant_arguments(call) | {"input_layout": "BSH"}
        fixed["query"] = call.query[run.tokens].flatten(1)[:, None]
        if window:
            # Each row gets the blocks from its window's first on, and a mask on that one's start.
            first = (self.issuer.lengths_on_device(lengths, table.device)[:, None] - window).clamp(
                min=0
            )
            tokens = torch.arange((window // size + 2) * size, device=table.device)
            columns = first // size + tokens[: window // size + 2]
            table = table.gather(1, columns.clamp(max=table.shape[1] - 1))
            fixed["atten_mask"] = tokens < first % size

        def varying() -> Arguments:
            skipped = (lengths - window).clamp(min=0) // size * size if window else 0
            return {"actual_seq_kvlen": (lengths - skipped).clamp(min=1).tolist()}

        return self.issuer.attention(fixed | {"block_table": table}, varying)

    def _gathered(self, call: AttentionCall, run: RequestRun) -> tuple[Tensor, ...]:
        query, size = call.query[run.tokens], call.key_cache.shape[1]
        length = int(call.seq_lens[run.requests.start])
        first = max(0, length - len(query) + 1 - call.window) if call.window else 0
        blocks = call.block_table[run.requests.start, first // size : -(-length // size)]
        key, value = _gather_context(
            call, blocks, slice(first % size, first % size + length - first)
        )
        band = (call.window - 1, 0 if call.causal else len(query)) if call.window else None
        mask = self.mask if call.causal or band else None
        return attend_unpaged(mask, query, key, value, call.scale, band)
