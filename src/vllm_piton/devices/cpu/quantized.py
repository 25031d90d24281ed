"""Packs int8, int4, FP8 and FP4 weights into the layout of csrc/weights/quantized.h."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.cpu._native import PANEL
from vllm_piton.devices.cpu.memory import WeightMemory
from vllm_piton.ops import PackedWeight
from vllm_piton.quant.matrix import QuantizedMatrix

# This many panels are packed at a time, which keeps the temporaries small.
_BAND_PANELS = 16


@dataclass(frozen=True, eq=False)
class QuantizedPanels(PackedWeight):
    """An "int8", "int4", "fp8" or "fp4" weight. See PitonQuantization in csrc/piton.h."""

    scales: Tensor
    zeros: Tensor | None
    channel_scales: Tensor | None
    bias: Tensor | None
    perm: Tensor | None
    input_scale_offset: Tensor | None
    moments: Tensor | None
    group_size: int
    act_quant: int


def pack_quantized(stack: QuantizedMatrix, memory: WeightMemory, narrow: bool) -> QuantizedPanels:
    """Pack a stack [count, N, K] into `memory`. With `narrow`, scales take 16 bits if exact."""
    in_features = stack.shape[-1]
    padded_in_features = in_features + -in_features % PANEL
    data = pack_words(stack, memory, partial(_words, dtype=stack.qweight.dtype, bits=stack.bits))
    group_size, channel_scales = stack.group_size, None
    if stack.scales.shape[-1] == 1:
        group_size = padded_in_features
    tables = [stack.scales] if stack.zeros is None else [stack.scales, stack.zeros]
    if stack.channel_scales is None:
        dtype = narrowest_dtype(tables) if narrow else torch.float32
    else:
        dtype, (tables[0], row_factors) = torch.uint8, _byte_scales(stack.scales)
        channel_scales = by_panel(stack.channel_scales * row_factors)[:, 0].contiguous()
    shape = len(data), -(-padded_in_features // group_size), PANEL
    scales, *zeros = (
        memory.empty(shape, dtype).copy_(by_panel(table, shape[1])) for table in tables
    )
    padding = 0, -in_features % PANEL
    return QuantizedPanels(
        format=f"{'fp' if stack.is_minifloat else 'int'}{stack.bits}",
        data=data,
        scales=scales,
        zeros=zeros[0] if zeros else None,
        channel_scales=channel_scales,
        bias=None if stack.input_scale_offset is None else _offset_correction(stack),
        perm=None if stack.perm is None else stack.perm.int(),
        input_scale_offset=stack.input_scale_offset,
        moments=None if stack.moments is None else functional.pad(stack.moments, padding),
        group_size=group_size,
        act_quant=int(stack.act_quant),
    )


def pack_words(
    stack: QuantizedMatrix, memory: WeightMemory, to_words: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return a stack's panels [num_panels, bytes of a column, 32], in which words alternate.

    `to_words` packs each row of some weights, which it gets as bytes, zero-padded to whole panels.
    """
    count, n, k = stack.shape
    shape = count, -(-n // PANEL), (k + -k % PANEL) * stack.bits // 8, PANEL
    panels = memory.empty(shape, torch.uint8)
    for matrix, packed in zip(stack.qweight.view(torch.uint8), panels, strict=True):
        bands = matrix.split(_BAND_PANELS * PANEL)
        for band, packed_band in zip(bands, packed.split(_BAND_PANELS), strict=True):
            fields = functional.pad(band, (0, -k % PANEL, 0, -len(band) % PANEL)).contiguous()
            words = to_words(fields).unflatten(0, (-1, PANEL)).transpose(1, 2)
            packed_band.flatten(1).view(words.dtype).view(words.shape).copy_(words)
    return panels.flatten(0, 1)


def _words(fields: Tensor, dtype: torch.dtype, bits: int) -> Tensor:
    """Pack each row of weights [N, K] of this `dtype`, which are given as bytes, into words.

    An int16 holds 2 FP8 weights. An int32 holds 4 int8 or 8 int4 weights, each plus 2 ** (bits -
    1). For int4, byte i has weight i in its low nibble and i + 4 in its high one. For FP4, an
    int32 holds four weights of even index and then the four between them.
    """
    if dtype.is_floating_point:
        return fields.view(torch.int16)
    if dtype == torch.uint8:
        # In each half of an int64, bytes 0 and 1 gain the codes of bytes 2 and 3.
        runs = fields.view(torch.int64)
        pairs = runs | runs >> 12
        evens, odds = (x & 0xFF | x >> 24 & 0xFF00 for x in (pairs, pairs >> 8))
        return (evens | odds << 16).int()
    words = (fields + (1 << bits - 1)).view(torch.int32)
    return words if bits == 8 else words[:, ::2] | words[:, 1::2] << 4


def _byte_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Split microscaling's scales [..., N, num_groups] into bytes and a factor for each row.

    A byte is a float16 without its sign and its last 7 bits. The factor puts a row's largest scale
    at the top of that range, so every scale down to 2^-29 of the largest is exact.
    """
    exponents = torch.frexp(scales.amax(-1, keepdim=True)).exponent.clamp(min=-110) - 16
    factors = exponents.float().exp2()
    return ((scales / factors).half().view(torch.int16) >> 7).to(torch.uint8), factors


def by_panel(table: Tensor, num_groups: int = 1) -> Tensor:
    """Rearrange scales or zeros from [count, N, num_groups] to [num_panels, num_groups, 32]."""
    padded = functional.pad(table, (0, num_groups - table.shape[2], 0, -table.shape[1] % PANEL))
    return padded.reshape(-1, PANEL, num_groups).transpose(1, 2)


def narrowest_dtype(tables: list[Tensor]) -> torch.dtype:
    """Return a 16-bit dtype that holds all the tables exactly, or else float32."""
    halves = (torch.bfloat16, torch.float16)
    exact = (dtype for dtype in halves if all(torch.equal(x.to(dtype).float(), x) for x in tables))
    return next(exact, torch.float32)


def _offset_correction(stack: QuantizedMatrix) -> Tensor:
    """Return the bias that cancels the offset of static activation quantization in each sum."""
    assert stack.input_scale_offset is not None
    sums = torch.stack([stack[i].dequantized().sum(-1) for i in range(len(stack.qweight))])
    added = sums * stack.input_scale_offset.prod(-1, keepdim=True)
    return by_panel(-added[..., None])[:, 0].contiguous()
