"""GEMMs on Ascend for each `AscendFormat`: linear layers, LoRA, embeddings and grouped GEMM."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.weight_formats import AscendFormat
from vllm_piton.devices.ascend.weights import AscendWeight
from vllm_piton.ops import PackedWeight
from vllm_piton.quant.minifloat import MX_GROUP_SIZE

# What a `group_list` holds, as the vendor's MoE operators number the choices.
CUMULATIVE_COUNTS, COUNTS = 0, 1


W8A8_FORMATS = AscendFormat.W8A8_DYNAMIC, AscendFormat.W8A8_STATIC
_MX_FORMATS = AscendFormat.MXFP8, AscendFormat.MXFP4


def quantize_input(x: Tensor, weight: AscendWeight) -> tuple[Tensor, Tensor | None]:
    """Return the int8 input of a W8A8 weight's GEMM, and its per-token scales if it has any."""
    if weight.format == AscendFormat.W8A8_DYNAMIC:
        return torch_npu.npu_dynamic_quant(x)
    factors = weight.input_multiplier, weight.input_offset
    return torch_npu.npu_quantize(x, *factors, torch.qint8, axis=-1, div_mode=False), None


def int8_gemm(
    x: Tensor, token_scales: Tensor | None, weight: AscendWeight, dtype: torch.dtype
) -> Tensor:
    """Multiply the result of `quantize_input` by its weight."""
    return torch_npu.npu_quant_matmul(
        x,
        weight.data,
        weight.scales,
        pertoken_scale=token_scales,
        bias=weight.correction,
        output_dtype=dtype,
    )


def _weight_only_gemm(x: Tensor, weight: AscendWeight) -> Tensor:
    assert weight.group_scales is not None
    num_groups = len(weight.group_scales)
    return torch_npu.npu_weight_quant_batchmatmul(
        x.contiguous() if weight.perm is None else x.index_select(1, weight.perm),
        weight.data,
        weight.group_scales,
        weight.group_offsets,
        antiquant_group_size=x.shape[1] // num_groups if num_groups > 1 else 0,
    )


def _microscaled_gemm(x: Tensor, weight: AscendWeight) -> Tensor:
    quantized, scales = torch_npu.npu_dynamic_mx_quant(x.contiguous(), dst_type=torch.float8_e4m3fn)
    options: dict[str, Any] = {"group_sizes": [1, 1, MX_GROUP_SIZE]}
    if weight.format == AscendFormat.MXFP4:
        options = {"group_sizes": [0, 0, MX_GROUP_SIZE], "x2_dtype": torch_npu.float4_e2m1fn_x2}
    return torch_npu.npu_quant_matmul(
        quantized,
        weight.data,
        weight.scales,
        scale_dtype=torch_npu.float8_e8m0fnu,
        pertoken_scale=scales,
        pertoken_scale_dtype=torch_npu.float8_e8m0fnu,
        output_dtype=x.dtype,
        **options,
    )


def linear(
    chip: Chip,
    x: Tensor,
    weight: AscendWeight,
    bias: Tensor | None,
    out_features: int,
    dtype: torch.dtype,
) -> Tensor:
    """Run `ops.linear` with the vendor's GEMM for the weight's format."""
    if weight.format in W8A8_FORMATS:
        product = int8_gemm(*quantize_input(x, weight), weight, x.dtype)
    elif weight.format == AscendFormat.WEIGHT_ONLY:
        product = _weight_only_gemm(x, weight)
    elif weight.format in _MX_FORMATS:
        product = _microscaled_gemm(x, weight)
    elif chip.float32_gemm_output and dtype == torch.float32 != weight.data.dtype:
        product = torch.mm(x.to(weight.data.dtype), weight.data, out_dtype=dtype)
    else:
        # Add the bias afterwards: not every chip can capture `addmm` on an NZ weight.
        product = functional.linear(x.to(weight.data.dtype), weight.data.mT)
    return (product if bias is None else product + bias).to(dtype)


def embedding(
    ids: Tensor,
    weight: AscendWeight,
    vocab_size: int,
    hidden_size: int,
    dtype: torch.dtype,
    vocab_start: int | None,
) -> Tensor:
    """Run `ops.embedding`, and return [num_tokens, hidden_size]."""
    table = weight.table
    assert table is not None, "the weight was not packed as an embedding"
    if vocab_start is None:
        return table.index_select(0, ids).to(dtype)
    shifted_ids = ids - vocab_start
    local_ids = shifted_ids.clamp(0, vocab_size - 1)
    return (
        table.index_select(0, local_ids)
        .masked_fill_((local_ids != shifted_ids)[:, None], 0)
        .to(dtype)
    )


def linear_by_head(x: Tensor, weight: PackedWeight, *_: object) -> Tensor:
    """Multiply x [num_tokens, num_heads, K] by a stack [num_heads, K, N], head by head."""
    return torch.bmm(x.transpose(0, 1), weight.data).transpose(0, 1)


def apply_lora(
    base: Tensor,
    x: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    lora_ranks: Tensor,
    slice_bounds: Tensor,
    lora_indices: Tensor,
) -> Tensor:
    """Run `ops.apply_lora` with shapes that do not depend on the step.

    Each token is multiplied by every adapter's A, and the other adapters' results are masked out.
    """
    shrunk = functional.linear(x, lora_a.flatten(0, 1)).view(
        len(x), len(lora_b), -1, lora_b.shape[1]
    )
    other_adapters = lora_indices[:, None] != torch.arange(len(lora_b), device=x.device)
    parts = shrunk.masked_fill(other_adapters[..., None, None], 0).unbind(2)
    b_slices = lora_b.flatten(0, 1).split(slice_bounds.diff().tolist(), dim=1)
    return base + torch.cat([a.flatten(1) @ b for a, b in zip(parts, b_slices, strict=True)], dim=1)


def _saturated(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8)


def to_int8(x: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """Quantize x to int8 where `npu_quantize` cannot: per token, or with fractional offsets."""
    return _saturated(x / scales + offsets)


class SortedTokens(NamedTuple):
    """The input of a grouped GEMM: tokens sorted by expert, and how many each expert takes."""

    x: Tensor  # [num_rows, K], with one row for each pair of a token and an expert.
    group_list: Tensor
    group_list_type: int  # COUNTS or CUMULATIVE_COUNTS.
    # Returns each row's local expert id.
    expert_ids: Callable[[], Tensor]
    dtype: torch.dtype  # Of the results.
    # Per-token scales, if `x` is already quantized to int8.
    scales: Tensor | None = None


def grouped_gemm(tokens: SortedTokens, weight: AscendWeight) -> Tensor:
    """Multiply each row by its expert's matrix in the stack, and return [num_rows, N]."""
    x, token_scales, scaling = tokens.x, tokens.scales, dict[str, Any]()
    if weight.format == AscendFormat.W8A8_STATIC:
        assert weight.input_multiplier is not None and weight.input_offset is not None
        multipliers, offsets = (
            per_expert.index_select(0, tokens.expert_ids())
            for per_expert in (weight.input_multiplier, weight.input_offset)
        )
        x = _saturated(x * multipliers + offsets)
        scaling = {"scale": [weight.scales], "bias": [weight.correction]}
    elif weight.format in (AscendFormat.W8A8_DYNAMIC, AscendFormat.W4A8):
        if token_scales is None:
            x, token_scales = torch_npu.npu_dynamic_quant(x)
        scaling = {"scale": [weight.scales], "per_token_scale": [token_scales]}
        if weight.format == AscendFormat.W4A8:
            scaling["bias"] = [weight.correction]
    elif weight.format == AscendFormat.WEIGHT_ONLY:
        assert weight.group_scales is not None and weight.group_offsets is not None
        scaling = {
            "antiquant_scale": [weight.group_scales.squeeze(1)],
            "antiquant_offset": [weight.group_offsets.squeeze(1)],
        }
    elif weight.format in _MX_FORMATS:
        x, token_scales = torch_npu.npu_dynamic_mx_quant(
            x.contiguous(), dst_type=torch.float8_e4m3fn
        )
        scaling = {
            "per_token_scale": [token_scales],
            "per_token_scale_dtype": torch_npu.float8_e8m0fnu,
        }
        if weight.format == AscendFormat.MXFP4:
            scaling |= {
                "antiquant_scale": [weight.scales],
                "weight_dtype": torch_npu.float4_e2m1fn_x2,
            }
        else:
            scaling |= {"scale": [weight.scales], "scale_dtype": torch_npu.float8_e8m0fnu}
    (product,) = torch_npu.npu_grouped_matmul(
        [x.contiguous()],
        [weight.data],
        group_list=tokens.group_list,
        split_item=2,  # One result for all the groups.
        group_type=0,  # The groups split M.
        group_list_type=tokens.group_list_type,
        output_dtype=tokens.dtype,
        **scaling,
    )
    return product
