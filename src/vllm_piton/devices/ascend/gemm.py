"""The multiplies, for each form of `Weight`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.weights import AscendFormat, AscendWeight
from vllm_piton.ops import PackedWeight

# What a list of groups holds, as the MoE operators number it.
CUMULATIVE_COUNTS, COUNTS = 0, 1


def _with_int8_inputs(x: Tensor, weight: AscendWeight) -> Tensor:
    if weight.format == AscendFormat.W8A8_DYNAMIC:
        codes, row_scales = torch_npu.npu_dynamic_quant(x)
    else:
        codes = torch_npu.npu_quantize(
            x, weight.input_multiplier, weight.input_offset, torch.qint8, axis=-1, div_mode=False
        )
        row_scales = None
    return torch_npu.npu_quant_matmul(
        codes,
        weight.data,
        weight.scales,
        pertoken_scale=row_scales,
        bias=weight.correction,
        output_dtype=x.dtype,
    )


def _with_float_inputs(x: Tensor, weight: AscendWeight) -> Tensor:
    assert weight.group_scales is not None
    groups = len(weight.group_scales)
    return torch_npu.npu_weight_quant_batchmatmul(
        x.contiguous() if weight.order is None else x.index_select(1, weight.order),
        weight.data,
        weight.group_scales,
        weight.group_offsets,
        antiquant_group_size=x.shape[1] // groups if groups > 1 else 0,
    )


def linear(
    chip: Chip,
    x: Tensor,
    weight: AscendWeight,
    bias: Tensor | None,
    out_features: int,
    dtype: torch.dtype,
) -> Tensor:
    if weight.format in (AscendFormat.W8A8_DYNAMIC, AscendFormat.W8A8_STATIC):
        product = _with_int8_inputs(x, weight)
    elif weight.format == AscendFormat.WEIGHT_ONLY:
        product = _with_float_inputs(x, weight)
    elif chip.float32_gemm_output and dtype == torch.float32 != weight.data.dtype:
        product = torch.mm(x.to(weight.data.dtype), weight.data, out_dtype=dtype)
    else:
        # Without the bias: not every chip can capture `addmm` on NZ.
        product = functional.linear(x.to(weight.data.dtype), weight.data.mT)
    return (product if bias is None else product + bias).to(dtype)


def embedding(
    ids: Tensor,
    weight: AscendWeight,
    count: int,
    width: int,
    dtype: torch.dtype,
    first: int | None,
) -> Tensor:
    table = weight.table
    assert table is not None, "packed as a table"
    if first is None:
        return table.index_select(0, ids).to(dtype)
    wanted = ids - first
    own = wanted.clamp(0, count - 1)
    return table.index_select(0, own).masked_fill((own != wanted)[:, None], 0).to(dtype)


def linear_by_head(x: Tensor, weight: PackedWeight, *_: object) -> Tensor:
    """x [rows, heads, K] by a stack [heads, K, N]."""
    return torch.bmm(x.transpose(0, 1), weight.data).transpose(0, 1)


def apply_lora(
    base: Tensor,
    x: Tensor,
    down: Tensor,
    up: Tensor,
    ranks: Tensor,
    bounds: Tensor,
    adapters: Tensor,
) -> Tensor:
    """Each row goes down by all adapters and keeps its own, so no shape depends on the step."""
    narrow = functional.linear(x, down.flatten(0, 1)).view(len(x), len(up), -1, up.shape[1])
    others = adapters[:, None] != torch.arange(len(up), device=x.device)
    parts = narrow.masked_fill(others[..., None, None], 0).unbind(2)
    ups = up.flatten(0, 1).split(bounds.diff().tolist(), dim=1)
    return base + torch.cat([a.flatten(1) @ b for a, b in zip(parts, ups, strict=True)], dim=1)


def _saturated(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8)


def to_int8(x: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """For scales that `npu_quantize` does not take: by row, or with fractional offsets."""
    return _saturated(x / scales + offsets)


class SortedTokens(NamedTuple):
    """Tokens sorted by expert, and how many of them each matrix of a stack takes."""

    rows: Tensor
    groups: Tensor
    groups_type: int  # COUNTS or CUMULATIVE_COUNTS.
    # Gives each row's matrix.
    owners: Callable[[], Tensor]
    dtype: torch.dtype  # Of the results.
    # If the rows have been rounded to int8.
    scales: Tensor | None = None


def grouped_gemm(given: SortedTokens, weight: AscendWeight) -> Tensor:
    x, row_scales, scaling = given.rows, given.scales, dict[str, Any]()
    if weight.format == AscendFormat.W8A8_STATIC:
        assert weight.input_multiplier is not None and weight.input_offset is not None
        multipliers, offsets = (
            each.index_select(0, given.owners())
            for each in (weight.input_multiplier, weight.input_offset)
        )
        x = _saturated(x * multipliers + offsets)
        scaling = {"scale": [weight.scales], "bias": [weight.correction]}
    elif weight.format == AscendFormat.W8A8_DYNAMIC:
        if row_scales is None:
            x, row_scales = torch_npu.npu_dynamic_quant(x)
        scaling = {"scale": [weight.scales], "per_token_scale": [row_scales]}
    elif weight.format == AscendFormat.WEIGHT_ONLY:
        assert weight.group_scales is not None and weight.group_offsets is not None
        scaling = {
            "antiquant_scale": [weight.group_scales.squeeze(1)],
            "antiquant_offset": [weight.group_offsets.squeeze(1)],
        }
    (product,) = torch_npu.npu_grouped_matmul(
        [x.contiguous()],
        [weight.data],
        group_list=given.groups,
        split_item=2,  # One result for all the groups.
        group_type=0,  # They split the rows.
        group_list_type=given.groups_type,
        output_dtype=given.dtype,
        **scaling,
    )
    return product
