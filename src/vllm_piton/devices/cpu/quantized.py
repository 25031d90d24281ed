"""Packing quantized weights into the layout of csrc/weights/quantized.h."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.cpu._native import PANEL
from vllm_piton.devices.cpu.memory import WeightMemory
from vllm_piton.ops import PackedWeight
from vllm_piton.quant.matrix import QuantizedMatrix

# Packed at a time, which keeps the temporaries small.
_BAND_PANELS = 16


@dataclass(frozen=True, eq=False)
class QuantizedPanels(PackedWeight):
    """An "int8", "int4" or "fp8" weight. PitonQuantization in csrc/piton.h has the shapes."""

    scales: Tensor
    zeros: Tensor | None
    bias: Tensor | None
    perm: Tensor | None
    input_scale_offset: Tensor | None
    moments: Tensor | None
    group_size: int
    act_quant: int


def is_quantized(weight: PackedWeight) -> bool:
    """Return whether the CPU packed this weight in a quantized format."""
    return isinstance(weight, QuantizedPanels)


def pack_quantized(stack: QuantizedMatrix, memory: WeightMemory, narrow: bool) -> QuantizedPanels:
    count, columns, depth = stack.shape
    panels, padded_depth = -(-columns // PANEL), depth + -depth % PANEL
    codes = memory.empty((count, panels, padded_depth * stack.bits // 8, PANEL), torch.uint8)
    for own, packed in zip(stack.qweight, codes, strict=True):
        for band, into in zip(
            own.split(_BAND_PANELS * PANEL), packed.split(_BAND_PANELS), strict=True
        ):
            words = _words(band, stack.bits).unflatten(0, (-1, PANEL)).transpose(1, 2)
            into.flatten(1).view(words.dtype).view(words.shape).copy_(words)

    tables = [stack.scales] if stack.zeros is None else [stack.scales, stack.zeros]
    dtype = _narrowest(tables) if narrow else torch.float32
    scales, *zeros = (
        memory.empty((count * panels, table.shape[-1], PANEL), dtype).copy_(_by_panel(table))
        for table in tables
    )
    padding = 0, -depth % PANEL
    return QuantizedPanels(
        format=f"{'fp' if stack.qweight.is_floating_point() else 'int'}{stack.bits}",
        data=codes.flatten(0, 1),
        scales=scales,
        zeros=zeros[0] if zeros else None,
        bias=None if stack.input_scale_offset is None else _offset_correction(stack),
        perm=None if stack.perm is None else stack.perm.int(),
        input_scale_offset=stack.input_scale_offset,
        moments=None if stack.moments is None else functional.pad(stack.moments, padding),
        group_size=stack.group_size + -stack.group_size % PANEL,
        act_quant=int(stack.act_quant),
    )


def _words(codes: Tensor, bits: int) -> Tensor:
    """What each column has in each step, with zero weights for padding."""
    columns, depth = codes.shape
    fields = functional.pad(codes.view(torch.uint8), (0, -depth % PANEL, 0, -columns % PANEL))
    fields = fields.contiguous()
    if codes.is_floating_point():
        return fields.view(torch.int16)
    words = (fields + (1 << bits - 1)).view(torch.int32)
    return words if bits == 8 else words[:, ::2] | words[:, 1::2] << 4


def _by_panel(table: Tensor) -> Tensor:
    """From [matrices, columns, groups] to [panels, groups, 32]."""
    padded = functional.pad(table, (0, 0, 0, -table.shape[1] % PANEL))
    return padded.reshape(-1, PANEL, table.shape[-1]).transpose(1, 2)


def _narrowest(tables: list[Tensor]) -> torch.dtype:
    halves = (torch.bfloat16, torch.float16)
    exact = (each for each in halves if all(torch.equal(x.to(each).float(), x) for x in tables))
    return next(exact, torch.float32)


def _offset_correction(stack: QuantizedMatrix) -> Tensor:
    """Takes back what the offset of static rounding adds to each sum."""
    assert stack.input_scale_offset is not None
    sums = torch.stack([stack[i].dequantized().sum(-1) for i in range(len(stack.qweight))])
    added = sums * stack.input_scale_offset.prod(-1, keepdim=True)
    return _by_panel(-added[..., None])[:, 0].contiguous()
