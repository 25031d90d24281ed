"""Packs a weight of blocks into the layout of csrc/weights/blocks.h."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.cpu._native import PANEL
from vllm_piton.devices.cpu.quantized import Allocate, allocate_panels, by_panel, narrowest_dtype
from vllm_piton.ops import PackedWeight
from vllm_piton.quant.matrix import QuantizedMatrix

# About so many weights are packed at a time, which keeps the temporaries small.
_BAND_WEIGHTS = 4 << 20


@dataclass(frozen=True, eq=False)
class BlockPanels(PackedWeight):
    """A "blocks" weight. See PitonBlocks in csrc/piton.h."""

    scales: Tensor
    factors: Tensor | None
    moments: Tensor | None
    bits: int
    levels: int
    block_size: int
    group_size: int
    act_quant: int


def pack_blocks(stack: QuantizedMatrix, allocate: Allocate, narrow: bool) -> BlockPanels:
    """Pack a stack [count, N, K]. With `narrow`, scales take 16 bits if exact."""
    data = _pack_panels(stack, allocate)

    def packed(tables: list[Tensor], dtype: torch.dtype) -> Tensor:
        parts = torch.stack([by_panel(x, x.shape[-1]) for x in tables], dim=2)
        return allocate(parts.shape, dtype).copy_(parts)

    scales = [x for x in (stack.scales, stack.offsets) if x is not None]
    factors = [x for x in (stack.factors, stack.offset_factors) if x is not None]
    if stack.bits == 2 and len(factors) == 2:
        factors = [factors[0] | factors[1] << 4]
    padding = 0, -stack.shape[-1] % PANEL
    return BlockPanels(
        format="blocks",
        data=data,
        scales=packed(scales, narrowest_dtype(scales) if narrow else torch.float32),
        factors=packed(factors, torch.int8) if factors else None,
        moments=None if stack.moments is None else functional.pad(stack.moments, padding),
        bits=stack.bits,
        levels=int(stack.levels),
        block_size=stack.block_size,
        group_size=stack.group_size,
        act_quant=int(stack.act_quant),
    )


def _pack_panels(stack: QuantizedMatrix, allocate: Allocate) -> Tensor:
    """Return a stack's panels, in which the words of the columns alternate."""
    count, _, k = stack.shape
    is_unsigned = stack.levels or (stack.offsets is not None and stack.bits < 8)
    bias, band_panels = 0 if is_unsigned else 1 << stack.bits - 1, -(-_BAND_WEIGHTS // k // PANEL)
    panels = allocate_panels(stack, allocate)
    by_matrix = panels.unflatten(0, (count, -1))
    for matrix, packed in zip(stack.qweight.view(torch.uint8), by_matrix, strict=True):
        bands = zip(matrix.split(band_panels * PANEL), packed.split(band_panels), strict=True)
        for band, packed_band in bands:
            codes = functional.pad(band, (0, -k % PANEL, 0, -len(band) % PANEL)).contiguous()
            words = _words(codes + bias, stack.bits).unflatten(0, (-1, PANEL)).transpose(1, 2)
            packed_band.flatten(1).view(words.dtype).view(words.shape).copy_(words)
    return panels


def _words(codes: Tensor, bits: int) -> Tensor:
    """Pack each row of unsigned `codes` [N, K] into int32, `bits` of them for each chunk of 32."""
    steps, low_bits = codes.view(torch.int32).unflatten(1, (-1, 8)), 1 << bits.bit_length() - 1
    fields = []
    for width, first_bit in ((low_bits, 0), (bits - low_bits, low_bits))[: 1 + (bits > low_bits)]:
        field = steps if width == bits else steps >> first_bit & ((1 << width) - 1) * 0x01010101
        first, *later = field.unflatten(2, (width, -1)).unbind(3)
        fields.append(sum((x << width * nth for nth, x in enumerate(later, 1)), first))
    return torch.cat(fields, dim=2).flatten(1)
