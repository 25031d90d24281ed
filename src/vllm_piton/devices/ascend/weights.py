"""Packs each weight into the nearest format that the chip has a GEMM for, and logs conversions."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import NZ, TILE, Chip
from vllm_piton.devices.ascend.weight_formats import (
    AscendFormat,
    choose_format,
    online_quantizer,
    without_blocks,
)
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.ops import PackedWeight
from vllm_piton.quant.matrix import FP4_MAGNITUDES, Matrix, QuantizedMatrix
from vllm_piton.quant.minifloat import MX_GROUP_SIZE

_logger = logging.getLogger("vllm.piton")


@dataclass(frozen=True, eq=False)
class AscendWeight(PackedWeight):
    """A weight on the NPU, whose `data` is one matrix [K, N] or a stack [count, K, N]."""

    # For W8A8: the per-channel scales [N]. For W4A8: their float32 bits in int64 [count, 1, N].
    # For MXFP8 and MXFP4: the exponents [..., K / 64, N, 2] in uint8.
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


def _as_integers(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """Return MXFP4 weights as int8, which holds twice their values. Integer weights stay."""
    if matrix.channel_scales is None:
        return matrix
    doubled = (2 * torch.tensor(FP4_MAGNITUDES)).to(torch.int8)
    qweight = torch.cat((doubled, -doubled))[matrix.qweight.int()]
    return QuantizedMatrix(qweight, matrix.scales * matrix.channel_scales / 2, 8, matrix.group_size)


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
        matrix = matrix.loaded()
        format, bits, change = choose_format(self._chip, matrix, usage)
        if change:
            self._log(change)
        match format:
            case AscendFormat.FLOAT if len(matrix.shape) == 3:
                matrices = (matrix[i].dequantized().to(usage.dtype) for i in range(matrix.shape[0]))
                return self._pack_float(torch.stack(list(matrices)), usage)
            case AscendFormat.FLOAT:
                return self._pack_float(matrix.dequantized(), usage)
            case AscendFormat.MXFP8 | AscendFormat.MXFP4:
                return self._pack_microscaled(matrix, format)
            case AscendFormat.W4A8:
                return self._pack_w4a8(matrix, usage)
            case AscendFormat.WEIGHT_ONLY:
                return self._pack_weight_only(_as_integers(without_blocks(matrix)), usage, bits)
        return self._pack_w8a8(matrix, usage)

    def _pack_microscaled(self, matrix: QuantizedMatrix, format: AscendFormat) -> AscendWeight:
        assert matrix.channel_scales is not None
        scales = (matrix.scales * matrix.channel_scales).to(torch.float8_e8m0fnu).view(torch.uint8)
        groups = torch.arange(0, matrix.shape[-1], MX_GROUP_SIZE) // matrix.group_size
        pairs, qweight = (
            scales[..., groups].unflatten(-1, (-1, 2)),
            matrix.qweight.view(torch.uint8),
        )
        if format == AscendFormat.MXFP8:
            # Contiguous, so that EPLB can move an expert's bytes.
            data = self._to_device(qweight.mT, torch.uint8).view(torch.float8_e4m3fn)
            return AscendWeight(format, data, self._to_device(pairs.transpose(-3, -2), torch.uint8))
        data = torch_npu.npu_format_cast(
            self._to_device(qweight[..., ::2] | qweight[..., 1::2] << 4, torch.uint8),
            NZ,
            customize_dtype=torch.float8_e4m3fn,
            input_dtype=torch_npu.float4_e2m1fn_x2,
        )
        return AscendWeight(format, data.mT, self._to_device(pairs, torch.uint8).transpose(-3, -2))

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

    def _pack_weight_only(
        self, matrix: QuantizedMatrix, usage: WeightUsage, bits: int
    ) -> AscendWeight:
        """Pack for weight-only GEMM, in ND: it takes NZ only under the vendor's graph compiler."""
        qweight = matrix.qweight.to(self._device).mT.contiguous()
        if bits == 4:
            packed = torch_npu.npu_convert_weight_to_int4pack(qweight.flatten(0, -2).int())
            qweight = packed.view(*qweight.shape[:-1], -1)
        zeros = torch.zeros_like(matrix.scales) if matrix.zeros is None else matrix.zeros
        return AscendWeight(
            AscendFormat.WEIGHT_ONLY,
            qweight,
            group_scales=self._to_device(matrix.scales.mT, usage.dtype),
            group_offsets=self._to_device(-zeros.mT, usage.dtype),
            perm=None if matrix.perm is None else self._to_device(matrix.perm, torch.int32),
        )

    def _to_layout(self, matrix: Tensor, use_nz: bool) -> Tensor:
        nd = matrix.contiguous()
        return torch_npu.npu_format_cast(nd, NZ) if use_nz and 1 not in nd.shape[-2:] else nd

    def _to_device(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype).contiguous().to(self._device)

    def _log(self, change: str) -> None:
        if change not in self._logged:
            self._logged.add(change)
            _logger.warning("The Ascend %s %s.", self._chip.name, change)


class AscendWeights:
    """The NPU's `DeviceWeights`."""

    # Only the driver knows the bytes of an NZ tensor.
    files = None

    packs_unread_weights = False

    def __init__(self, packer: WeightPacker) -> None:
        self._packer = packer

    quantizer = staticmethod(online_quantizer)

    def pack(self, matrix: Matrix, usage: WeightUsage) -> PackedWeight:
        return self._packer.pack(matrix, usage)

    def format_key(self, weight: PackedWeight) -> Hashable:
        return tuple(name for name, value in vars(weight).items() if value is not None)

    def split_by_expert(self, weight: PackedWeight, num_experts: int) -> list[Tensor]:
        return [part.view(num_experts, -1) for part in weight.tensors()]
