"""Packs int8, int4, FP8 and FP4 weights into the layout of csrc/weights/quantized.h."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.cpu._native import PANEL, Runtime
from vllm_piton.ops import PackedWeight
from vllm_piton.quant.matrix import QuantizedMatrix

# Returns an uninitialized tensor of a packed weight.
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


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


def pack_quantized(
    stack: QuantizedMatrix, runtime: Runtime, allocate: Allocate, narrow: bool
) -> QuantizedPanels:
    """Pack a stack [count, N, K]. With `narrow`, scales take 16 bits if exact."""
    in_features = stack.shape[-1]
    padded_in_features = in_features + -in_features % PANEL
    data = _pack_panels(stack, runtime, allocate)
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
    scales, *zeros = (allocate(shape, dtype).copy_(by_panel(table, shape[1])) for table in tables)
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


def allocate_panels(stack: QuantizedMatrix, allocate: Allocate) -> Tensor:
    """Return room for a stack's panels: [num_panels, bytes of a column, 32], as uint8."""
    count, n, k = stack.shape
    return allocate(
        (count * -(-n // PANEL), (k + -k % PANEL) * stack.bits // 8, PANEL), torch.uint8
    )


def _pack_panels(stack: QuantizedMatrix, runtime: Runtime, allocate: Allocate) -> Tensor:
    """Return a stack's panels, in which the words of the columns alternate."""
    count, n, k = stack.shape
    panels, num_columns = allocate_panels(stack, allocate), n + -n % PANEL
    columns = torch.arange(count * num_columns).view(count, num_columns)
    targets, padding = columns[:, :n].flatten(), [columns[:, n:].flatten()]
    pack = partial(runtime.pack_quantized, panels, stack.bits, stack.is_minifloat)
    if not stack.unread:
        fields = stack.qweight.view(torch.uint8).contiguous().flatten()
        pack(targets, fields, 8, True, torch.arange(count * n) * k, torch.arange(k))
    for source, rows, offsets in stack.unread.runs() if stack.unread else ():
        if not source:
            padding.append(targets[rows])
            continue
        with source.open() as stored:
            layout = source.field_bits, source.is_signed, offsets, source.column_offsets
            pack(targets[rows], stored, *layout)
    if len(empty := torch.cat(padding)):
        zero = torch.zeros(1, dtype=torch.uint8)
        pack(empty, zero, 8, True, torch.zeros_like(empty), empty.new_zeros(k))
    return panels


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
    padding = 0, num_groups - table.shape[2], 0, -table.shape[1] % PANEL
    padded = functional.pad(table, padding) if any(padding) else table
    return padded.reshape(-1, PANEL, num_groups).transpose(1, 2)


def narrowest_dtype(tables: list[Tensor]) -> torch.dtype:
    """Return a 16-bit dtype that holds all the tables exactly, or else float32."""
    halves = (torch.bfloat16, torch.float16)
    return next((x for x in halves if all(_fits(table, x) for table in tables)), torch.float32)


def _fits(table: Tensor, dtype: torch.dtype) -> bool:
    if table.dtype in (dtype, torch.int8):
        return True
    # One row is nearly always enough to rule a dtype out.
    return all(torch.equal(x.to(dtype).float(), x.float()) for x in (table[0, 0], table))


def _offset_correction(stack: QuantizedMatrix) -> Tensor:
    """Return the bias that cancels the offset of static activation quantization in each sum."""
    assert stack.input_scale_offset is not None
    sums = torch.stack([stack[i].dequantized().sum(-1) for i in range(stack.shape[0])])
    added = sums * stack.input_scale_offset.prod(-1, keepdim=True)
    return by_panel(-added[..., None])[:, 0].contiguous()
