"""Chooses the nearest format that an Ascend chip has a GEMM for. This needs no torch_npu."""

from enum import StrEnum, auto
from functools import partial
from typing import NamedTuple

import torch

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.quant import online
from vllm_piton.quant.matrix import INTEGER_GROUP_MULTIPLE, ActivationQuant, QuantizedMatrix
from vllm_piton.quant.minifloat import MX_GROUP_SIZE

# The limit on N and on K of a quantized GEMM.
_MAX_QUANTIZED_DIM = 65535
INT4_PER_INT32 = 8


class AscendFormat(StrEnum):
    """The tag of an `AscendWeight`, which selects the vendor's GEMM."""

    FLOAT = auto()
    W8A8_DYNAMIC = auto()
    W8A8_STATIC = auto()
    W4A8 = auto()  # Experts only, with a dynamic scale for each token.
    WEIGHT_ONLY = auto()  # int8 or int4 weights, and float activations.
    # Both multiply activations that are quantized to MXFP8.
    MXFP8 = auto()
    MXFP4 = auto()


class FormatChoice(NamedTuple):
    """How a chip holds a quantized weight, and what the log should say of that."""

    format: AscendFormat
    bits: int
    # A clause that follows "The Ascend <chip>", if the weight or its inputs are converted.
    change: str | None = None


def online_quantizer(
    method: str, role: WeightRole, site: online.WeightSite
) -> online.Quantizer | None:
    """The NPU's `DeviceWeights.quantizer`. Its GEMMs take only uniform levels."""
    # A tied embedding's GEMM runs in float, so quantizing it would gain nothing.
    if role is WeightRole.TIED_EMBEDDING:
        return None
    # `fp8` gets int8, which has the same size and a GEMM on every chip.
    bits = 8 if site.is_lm_head else online.BITS_BY_METHOD[method]
    return online.by_shard(partial(online.quantize_weight, bits=bits))


def without_blocks(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """Return a weight of blocks as int4 or int8 in groups, with zero points. Others stay."""
    if not matrix.block_size:
        return matrix
    flat = matrix.flattened()
    qweight, scales, zeros = flat.qweight, flat.scales, None
    if flat.offsets is not None:
        # A block without a scale is constant, which only a zero point can express. That has 16
        # bits, in which `middle` would swamp it.
        is_constant, middle = scales == 0, 1 << flat.bits - 1 if flat.bits < 8 else 0
        qweight = (qweight - middle).masked_fill(
            is_constant.repeat_interleave(flat.block_size, -1), 0
        )
        scales = scales.masked_fill(is_constant, 1)
        zeros = -flat.offsets / scales - middle * ~is_constant
    return QuantizedMatrix(
        qweight, scales, 4 if flat.bits <= 4 else 8, flat.block_size, zeros=zeros
    )


def choose_format(chip: Chip, matrix: QuantizedMatrix, usage: WeightUsage) -> FormatChoice:
    """Return the format for a weight [N, K] or a stack. Its tensors may be on the meta device."""
    dtype = str(usage.dtype).removeprefix("torch.")
    if matrix.block_size:
        choice = choose_format(chip, without_blocks(_outline_of(matrix)), usage)
        if choice.change or (choice.bits == matrix.bits and not matrix.levels):
            return choice
        return choice._replace(
            change="has no GEMM for some of GGUF's types, so Piton converts those to int8"
        )
    if _supports_microscaling(chip, matrix, usage):
        return FormatChoice(
            AscendFormat.MXFP4 if matrix.bits == 4 else AscendFormat.MXFP8, matrix.bits
        )
    if description := _why_float(chip, matrix, usage):
        change = f"has no GEMM for {description}, so Piton converts those to {dtype}"
        return FormatChoice(AscendFormat.FLOAT, 8 * usage.dtype.itemsize, change)
    if matrix.is_minifloat:
        change = "has no GEMM for MXFP4 weights, so Piton converts those to int8, which is exact"
        return FormatChoice(AscendFormat.WEIGHT_ONLY, 8, change)
    if _supports_w8a8(chip, matrix):
        is_static = matrix.input_scale_offset is not None
        return FormatChoice(AscendFormat.W8A8_STATIC if is_static else AscendFormat.W8A8_DYNAMIC, 8)
    if _supports_w4a8(chip, matrix, usage):
        return FormatChoice(AscendFormat.W4A8, 4)
    can_pack = chip.has("npu_convert_weight_to_int4pack") and matrix.shape[-2] % INT4_PER_INT32 == 0
    if matrix.bits == 4 and not can_pack:
        change = "has no GEMM for some int4 weights, so Piton converts those to int8"
        return FormatChoice(AscendFormat.WEIGHT_ONLY, 8, change)
    if matrix.act_quant is ActivationQuant.NONE:
        return FormatChoice(AscendFormat.WEIGHT_ONLY, matrix.bits)
    change = (
        f"has no GEMM with int8 inputs for some int{matrix.bits} weights, so Piton leaves their "
        f"inputs in {dtype}"
    )
    return FormatChoice(AscendFormat.WEIGHT_ONLY, matrix.bits, change)


def _outline_of(matrix: QuantizedMatrix) -> QuantizedMatrix:
    return matrix.map_outputs(lambda tensor: tensor.to("meta"))


def _is_mx(matrix: QuantizedMatrix, usage: WeightUsage) -> bool:
    """Return whether the scales are powers of two for whole MX groups, in a bfloat16 model."""
    if (
        matrix.channel_scales is None
        or matrix.group_size % MX_GROUP_SIZE
        or usage.dtype != torch.bfloat16
    ):
        return False
    scales = matrix.scales * matrix.channel_scales
    return scales.is_meta or bool((scales.frexp().mantissa == 0.5).all())


def _supports_microscaling(chip: Chip, matrix: QuantizedMatrix, usage: WeightUsage) -> bool:
    n, k = matrix.shape[-2:]
    # Scales go in pairs. MXFP4 needs whole tiles of NZ, and so cannot move between ranks.
    fits = k % (2 * MX_GROUP_SIZE) == 0 and (matrix.bits == 8 or not (n % 32 or usage.movable))
    is_gemm = usage.role in (WeightRole.LINEAR, WeightRole.EXPERTS)
    return chip.has("npu_dynamic_mx_quant") and fits and is_gemm and _is_mx(matrix, usage)


def _why_float(chip: Chip, matrix: QuantizedMatrix, usage: WeightUsage) -> str | None:
    """Describe the weight if no quantized GEMM takes it, or else return None."""
    in_features, grouped = matrix.shape[-1], matrix.scales.shape[-1] > 1
    role = usage.role
    is_moe, packable = role is WeightRole.EXPERTS, matrix.shape[-2] % INT4_PER_INT32 == 0
    reasons = {
        f"these FP{matrix.bits} weights": matrix.is_minifloat
        and (matrix.bits == 8 or is_moe or not _is_mx(matrix, usage)),
        "a quantized embedding": role in (WeightRole.TIED_EMBEDDING, WeightRole.EMBEDDING),
        f"quantized weights with a side over {_MAX_QUANTIZED_DIM}": max(matrix.shape)
        > _MAX_QUANTIZED_DIM,
        "weights with a short last group": grouped and in_features % matrix.group_size,
        "GGUF's types with blocks of 16 (Q2_K, Q3_K and Q6_K)": grouped
        and not matrix.is_minifloat
        and matrix.group_size % INTEGER_GROUP_MULTIPLE,
        "quantized experts": is_moe and not chip.quantized_experts,
        "experts in activation order": is_moe and matrix.perm is not None,
        "int8 experts in groups": is_moe and grouped and not (matrix.bits == 4 and packable),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _has_zeros(matrix: QuantizedMatrix) -> bool:
    return matrix.zeros is not None and (matrix.zeros.is_meta or bool(matrix.zeros.any()))


def _supports_w8a8(chip: Chip, matrix: QuantizedMatrix) -> bool:
    if (
        matrix.bits != 8
        or matrix.scales.shape[-1] > 1
        or _has_zeros(matrix)
        or matrix.perm is not None
    ):
        return False
    if matrix.input_scale_offset is not None:
        offsets = matrix.input_scale_offset[..., 1]
        return offsets.is_meta or bool((offsets.frac() == 0).all())
    return matrix.act_quant is ActivationQuant.PER_TOKEN and chip.has("npu_dynamic_quant")


def _supports_w4a8(chip: Chip, matrix: QuantizedMatrix, usage: WeightUsage) -> bool:
    """Return whether this is the W4A8 that vllm-ascend ships: experts, symmetric, per channel."""
    return (
        chip.w4a8_experts
        and (usage.role, usage.dtype) == (WeightRole.EXPERTS, torch.bfloat16)
        and (matrix.bits, matrix.act_quant) == (4, ActivationQuant.PER_TOKEN)
        and matrix.scales.shape[-1] == 1
        and matrix.shape[-2] % INT4_PER_INT32 == 0
        and not _has_zeros(matrix)
    )
