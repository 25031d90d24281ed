"""Packs each weight into the nearest format that the chip has a GEMM for, and logs conversions."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from enum import StrEnum, auto

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import NZ, TILE, Chip
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.ops import PackedWeight
from vllm_piton.quant import online
from vllm_piton.quant.matrix import ActivationQuant, Matrix, QuantizedMatrix

_logger = logging.getLogger("vllm.piton")
# The limit on N and on K of a quantized GEMM.
_MAX_QUANTIZED_DIM = 65535
_INT4_PER_INT32 = 8


class AscendFormat(StrEnum):
    """The tag of an `AscendWeight`, which selects the vendor's GEMM."""

    FLOAT = auto()
    W8A8_DYNAMIC = auto()
    W8A8_STATIC = auto()
    W4A8 = auto()  # Experts only, with a dynamic scale for each token.
    WEIGHT_ONLY = auto()  # int8 or int4 weights, and float activations.


@dataclass(frozen=True, eq=False)
class AscendWeight(PackedWeight):
    """A weight on the NPU, whose `data` is one matrix [K, N] or a stack [count, K, N]."""

    # For W8A8: the per-channel scales [N]. For W4A8: their float32 bits in int64 [count, 1, N].
    scales: Tensor | None = None
    # The same in float32, for the kernel that fuses a stack's GEMM with SwiGLU.
    swiglu_scales: Tensor | None = None
    # For static activation quantization: x_int8 = x * multiplier + offset. Both are [K], or [count,
    # 1] for a stack. `correction` [N] takes the offset out of the product. W4A8's kernel has an
    # offset of its own, and so a `correction` too.
    input_multiplier: Tensor | None = None
    input_offset: Tensor | None = None
    # 1 / multiplier in the input's dtype, for the kernel that fuses a norm with the quantization.
    input_divisor: Tensor | None = None
    correction: Tensor | None = None
    # For weight-only quantization: weight = (qweight + offset) * scale, both [num_groups, N].
    group_scales: Tensor | None = None
    group_offsets: Tensor | None = None
    perm: Tensor | None = None  # The activation order [K], as in `QuantizedMatrix`.
    # The rows [N, K] of a tied embedding.
    table: Tensor | None = None


def _why_float(chip: Chip, matrix: QuantizedMatrix, role: WeightRole) -> str | None:
    """Describe the weight if no quantized GEMM takes it, or else return None."""
    in_features, grouped = matrix.shape[-1], matrix.scales.shape[-1] > 1
    is_moe, packable = role is WeightRole.EXPERTS, matrix.shape[-2] % _INT4_PER_INT32 == 0
    reasons = {
        "FP8 weights": matrix.qweight.dtype != torch.int8,
        "a quantized tied embedding": role in (WeightRole.TIED_EMBEDDING, WeightRole.EMBEDDING),
        f"quantized weights with a side over {_MAX_QUANTIZED_DIM}": max(matrix.shape)
        > _MAX_QUANTIZED_DIM,
        "weights with a short last group": grouped and in_features % matrix.group_size,
        "quantized experts": is_moe and not chip.quantized_experts,
        "experts in activation order": is_moe and matrix.perm is not None,
        "int8 experts in groups": is_moe and grouped and not (matrix.bits == 4 and packable),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _has_zeros(matrix: QuantizedMatrix) -> bool:
    return matrix.zeros is not None and bool(matrix.zeros.any())


def _supports_w8a8(chip: Chip, matrix: QuantizedMatrix, role: WeightRole) -> bool:
    if (
        matrix.bits != 8
        or matrix.scales.shape[-1] > 1
        or _has_zeros(matrix)
        or matrix.perm is not None
    ):
        return False
    if matrix.input_scale_offset is not None:
        return bool((matrix.input_scale_offset[..., 1].frac() == 0).all())
    return matrix.act_quant is ActivationQuant.PER_TOKEN and chip.has("npu_dynamic_quant")


def _supports_w4a8(chip: Chip, matrix: QuantizedMatrix, usage: WeightUsage) -> bool:
    """Return whether this is the W4A8 that vllm-ascend ships: experts, symmetric, per channel."""
    return (
        chip.w4a8_experts
        and (usage.role, usage.dtype) == (WeightRole.EXPERTS, torch.bfloat16)
        and (matrix.bits, matrix.act_quant) == (4, ActivationQuant.PER_TOKEN)
        and matrix.scales.shape[-1] == 1
        and matrix.shape[-2] % _INT4_PER_INT32 == 0
        and not _has_zeros(matrix)
    )


def _fills_whole_tiles(stack: Tensor) -> bool:
    """Return whether `npu_grouped_matmul` takes this stack [count, K, N] in NZ."""
    in_features, out_features = stack.shape[1:]
    return in_features % TILE == 0 and out_features * stack.itemsize % 32 == 0


class WeightPacker:
    """Moves weights to the NPU, in the ND or NZ layout as `weight_nz_mode` and the chip allow."""

    def __init__(self, chip: Chip, device: torch.device, nz_mode: int) -> None:
        self._chip, self._device = chip, device
        self._nz_mode = 2 if chip.always_nz else nz_mode
        self._logged: set[str] = set()

    def pack(self, matrix: Matrix, usage: WeightUsage) -> AscendWeight:
        """Pack a host weight [N, K] or a stack [count, N, K] for the NPU's GEMMs."""
        if isinstance(matrix, Tensor):
            return self._pack_float(matrix, usage)
        if description := _why_float(self._chip, matrix, usage.role):
            self._log(f"has no GEMM for {description}, so Piton converts those to {usage.dtype}")
            matrices = (
                [matrix[i] for i in range(matrix.shape[0])] if len(matrix.shape) == 3 else None
            )
            if matrices is None:
                return self._pack_float(matrix.dequantized(), usage)
            return self._pack_float(
                torch.stack([m.dequantized().to(usage.dtype) for m in matrices]), usage
            )
        if _supports_w8a8(self._chip, matrix, usage.role):
            return self._pack_w8a8(matrix, usage)
        if _supports_w4a8(self._chip, matrix, usage):
            return self._pack_w4a8(matrix, usage)
        if matrix.act_quant is not ActivationQuant.NONE:
            self._log(
                f"has no GEMM with int8 inputs for some int{matrix.bits} weights, so Piton leaves "
                f"their inputs in {usage.dtype}"
            )
        return self._pack_weight_only(matrix, usage)

    def _pack_float(self, matrix: Tensor, usage: WeightUsage) -> AscendWeight:
        dtype = torch.float32 if usage.role is WeightRole.MOE_ROUTER else usage.dtype
        weight = matrix.to(dtype).to(self._device)
        # Only the driver knows the bytes of an NZ tensor, so it cannot be sent in parts.
        stays_nd = usage.movable or usage.role in (
            WeightRole.MOE_ROUTER,
            WeightRole.PER_HEAD,
            WeightRole.EMBEDDING,
        )
        use_nz = self._nz_mode == 2 and not stays_nd
        if usage.role in (WeightRole.EXPERTS, WeightRole.PER_HEAD):
            return AscendWeight(
                AscendFormat.FLOAT,
                self._to_layout(weight.mT, use_nz and _fills_whole_tiles(weight.mT)),
            )
        table = weight if usage.role in (WeightRole.TIED_EMBEDDING, WeightRole.EMBEDDING) else None
        return AscendWeight(AscendFormat.FLOAT, self._to_layout(weight, use_nz).mT, table=table)

    def _pack_w8a8(self, matrix: QuantizedMatrix, usage: WeightUsage) -> AscendWeight:
        qweight, scales = matrix.qweight.to(self._device), matrix.scales[..., 0]
        is_moe = usage.role is WeightRole.EXPERTS
        use_nz = self._nz_mode > 0 and not usage.movable
        use_nz = use_nz and (not is_moe or _fills_whole_tiles(qweight.mT))
        if self._chip.nz_transposed:
            qweight = self._to_layout(qweight, use_nz).mT
        else:
            qweight = self._to_layout(qweight.mT, use_nz)
        # For bfloat16 results, the grouped GEMM takes its scales in bfloat16.
        dtype = usage.dtype if is_moe and usage.dtype == torch.bfloat16 else torch.float32
        if matrix.input_scale_offset is None:
            # The fused kernel reads float32, though its documentation and host code allow bfloat16.
            for_swiglu = self._to_device(scales, torch.float32) if is_moe and use_nz else None
            return AscendWeight(
                AscendFormat.W8A8_DYNAMIC, qweight, self._to_device(scales, dtype), for_swiglu
            )

        # `npu_quantize` takes the multiplier and the offset in the input's dtype. The GEMM's scales
        # and correction follow from the rounded values, so that the rounding cancels.
        input_dtype = torch.float32 if is_moe else usage.dtype
        scale, offset = matrix.input_scale_offset.split(1, dim=-1)
        multiplier = scale.reciprocal().clamp(max=torch.finfo(input_dtype).max).to(input_dtype)
        offset = offset.to(input_dtype)
        correction = matrix.qweight.sum(-1, dtype=torch.int32) * -offset.int()
        scales = self._to_device(scales / multiplier.float(), dtype)
        if not is_moe:
            multiplier, offset = (
                scalar.expand(matrix.shape[-1]) for scalar in (multiplier, offset)
            )
            if usage.dtype == torch.float16:
                # Otherwise the GEMM would convert the scales at every call, and truncate them.
                scales = torch_npu.npu_trans_quant_param(scales, None, 1)
        return AscendWeight(
            AscendFormat.W8A8_STATIC,
            qweight,
            scales,
            input_multiplier=self._to_device(multiplier, input_dtype),
            input_offset=self._to_device(offset, input_dtype),
            input_divisor=None if is_moe else self._to_device(1 / multiplier.float(), input_dtype),
            correction=self._to_device(correction, torch.int32),
        )

    def _pack_w4a8(self, matrix: QuantizedMatrix, usage: WeightUsage) -> AscendWeight:
        qweight, scales = matrix.qweight, matrix.scales.float().mT.contiguous()
        pairs = (qweight[:, 1::2] << 4 | qweight[:, ::2] & 15).to(self._device).mT
        use_nz = self._nz_mode > 0 and not usage.movable and _fills_whole_tiles(pairs)
        # The kernel multiplies by x - 8, which it can split into two int4.
        correction = 8 * qweight.sum(-1, dtype=torch.int32) * scales[:, 0]
        return AscendWeight(
            AscendFormat.W4A8,
            self._to_layout(pairs, use_nz).view(torch.int32),
            self._to_device(scales.view(torch.int32).long() & 0xFFFFFFFF, torch.int64),
            correction=self._to_device(correction, torch.float32),
        )

    def _pack_weight_only(self, matrix: QuantizedMatrix, usage: WeightUsage) -> AscendWeight:
        """Pack for weight-only GEMM, in ND: it takes NZ only under the vendor's graph compiler."""
        qweight = matrix.qweight.to(self._device).mT.contiguous()
        if matrix.bits == 4:
            qweight = self._packed_in_int32(qweight)
        zeros = torch.zeros_like(matrix.scales) if matrix.zeros is None else matrix.zeros
        return AscendWeight(
            AscendFormat.WEIGHT_ONLY,
            qweight,
            group_scales=self._to_device(matrix.scales.mT, usage.dtype),
            group_offsets=self._to_device(-zeros.mT, usage.dtype),
            perm=None if matrix.perm is None else self._to_device(matrix.perm, torch.int32),
        )

    def _packed_in_int32(self, qweight: Tensor) -> Tensor:
        out_features = qweight.shape[-1]
        if not self._chip.has("npu_convert_weight_to_int4pack") or out_features % _INT4_PER_INT32:
            self._log("has no GEMM for some int4 weights, so Piton converts those to int8")
            return qweight
        packed = torch_npu.npu_convert_weight_to_int4pack(qweight.view(-1, out_features).int())
        return packed.view(*qweight.shape[:-1], -1)

    def _to_layout(self, matrix: Tensor, use_nz: bool) -> Tensor:
        nd = matrix.contiguous()
        return torch_npu.npu_format_cast(nd, NZ) if use_nz and 1 not in nd.shape[-2:] else nd

    def _to_device(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype).contiguous().to(self._device)

    def _log(self, change: str) -> None:
        if change not in self._logged:
            self._logged.add(change)
            _logger.warning("The Ascend %s %s.", self._chip.name, change.replace("torch.", ""))


class AscendWeights:
    """The NPU's `DeviceWeights`."""

    def __init__(self, packer: WeightPacker) -> None:
        self._packer = packer

    def quantizer(self, bits: int, role: WeightRole, is_lm_head: bool) -> online.Quantizer | None:
        # A tied embedding's GEMM runs in float, so quantizing it would gain nothing.
        return (
            None
            if role is WeightRole.TIED_EMBEDDING
            else lambda weight: online.quantize_weight(weight, bits)
        )

    def pack(self, matrix: Matrix, usage: WeightUsage) -> PackedWeight:
        return self._packer.pack(matrix, usage)

    def format_key(self, weight: PackedWeight) -> Hashable:
        return tuple(name for name, value in vars(weight).items() if value is not None)

    def split_by_expert(self, weight: PackedWeight, num_experts: int) -> list[Tensor]:
        return [part.view(num_experts, -1) for part in weight.tensors()]
