"""Packs each matrix into the nearest form that the chip multiplies, and logs what that changes."""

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
# Of either side of an integer matrix.
_LONGEST_SIDE = 65535
_CODES_IN_INT32 = 8


class AscendFormat(StrEnum):
    """The tag of an `AscendWeight`, which selects the vendor's GEMM."""

    FLOAT = auto()
    W8A8_DYNAMIC = auto()
    W8A8_STATIC = auto()
    WEIGHT_ONLY = auto()  # int8 or int4 weights, and float activations.


@dataclass(frozen=True, eq=False)
class AscendWeight(PackedWeight):
    """A weight on the NPU, whose `data` is one matrix [K, N] or a stack [count, K, N]."""

    # For a matrix that multiplies int8 inputs: [N].
    scales: Tensor | None = None
    # The same in float32, for the kernel that fuses a stack's GEMM with SwiGLU.
    swiglu_scales: Tensor | None = None
    # If the inputs are quantized statically, code = input * multiplier + offset. Both are [K], or
    # for a stack [count, 1]. The correction [N] takes the offset out of the product.
    input_multiplier: Tensor | None = None
    input_offset: Tensor | None = None
    correction: Tensor | None = None
    # For codes that multiply float inputs: weight = (code + offset) * scale, both [groups, N].
    group_scales: Tensor | None = None
    group_offsets: Tensor | None = None
    order: Tensor | None = None
    # The rows [N, K] of a tied embedding.
    table: Tensor | None = None


def _why_float(chip: Chip, matrix: QuantizedMatrix, role: WeightRole) -> str | None:
    """What the matrix is, if no integer multiply takes it."""
    depth, grouped = matrix.shape[-1], matrix.scales.shape[-1] > 1
    experts, packable = role is WeightRole.EXPERTS, matrix.shape[-2] % _CODES_IN_INT32 == 0
    reasons = {
        "FP8 weights": matrix.qweight.dtype != torch.int8,
        "a quantized tied embedding": role in (WeightRole.TIED_EMBEDDING, WeightRole.EMBEDDING),
        f"quantized weights with a side over {_LONGEST_SIDE}": max(matrix.shape) > _LONGEST_SIDE,
        "weights with a short last group": grouped and depth % matrix.group_size,
        "quantized experts": experts and not chip.quantized_experts,
        "experts in activation order": experts and matrix.perm is not None,
        "int8 experts in groups": experts and grouped and not (matrix.bits == 4 and packable),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _takes_int8_inputs(chip: Chip, matrix: QuantizedMatrix, role: WeightRole) -> bool:
    has_zeros = matrix.zeros is not None and bool(matrix.zeros.any())
    if matrix.bits != 8 or matrix.scales.shape[-1] > 1 or has_zeros or matrix.perm is not None:
        return False
    if matrix.input_scale_offset is not None:
        return bool((matrix.input_scale_offset[..., 1].frac() == 0).all())
    return matrix.act_quant is ActivationQuant.PER_TOKEN and chip.has("npu_dynamic_quant")


def _fills_whole_tiles(stack: Tensor) -> bool:
    """Whether `npu_grouped_matmul` takes this stack [count, K, N] in NZ."""
    depth, columns = stack.shape[1:]
    return depth % TILE == 0 and columns * stack.itemsize % 32 == 0


class WeightPacker:
    def __init__(self, chip: Chip, device: torch.device, nz_mode: int) -> None:
        self._chip, self._device = chip, device
        self._nz_mode = 2 if chip.always_nz else nz_mode
        self._logged: set[str] = set()

    def pack(self, matrix: Matrix, usage: WeightUsage) -> AscendWeight:
        if isinstance(matrix, Tensor):
            return self._floats(matrix, usage)
        if what := _why_float(self._chip, matrix, usage.role):
            self._log(f"does not multiply {what}, so Piton converts those to {usage.dtype}")
            each = [matrix[i] for i in range(matrix.shape[0])] if len(matrix.shape) == 3 else None
            if each is None:
                return self._floats(matrix.dequantized(), usage)
            return self._floats(torch.stack([m.dequantized().to(usage.dtype) for m in each]), usage)
        if _takes_int8_inputs(self._chip, matrix, usage.role):
            return self._for_int8_inputs(matrix, usage)
        if matrix.act_quant is not ActivationQuant.NONE:
            self._log(
                f"has no int8 multiply for some int{matrix.bits} weights, so Piton leaves their "
                f"inputs in {usage.dtype}"
            )
        return self._for_float_inputs(matrix, usage)

    def _floats(self, matrix: Tensor, usage: WeightUsage) -> AscendWeight:
        dtype = torch.float32 if usage.role is WeightRole.MOE_ROUTER else usage.dtype
        rows = matrix.to(dtype).to(self._device)
        # Only the driver knows the bytes of a tiled tensor, so they cannot be sent in parts.
        stays_plain = usage.movable or usage.role in (
            WeightRole.MOE_ROUTER,
            WeightRole.PER_HEAD,
            WeightRole.EMBEDDING,
        )
        tiles = self._nz_mode == 2 and not stays_plain
        if usage.role is WeightRole.EXPERTS:
            return AscendWeight(
                AscendFormat.FLOAT, self._formatted(rows.mT, tiles and _fills_whole_tiles(rows.mT))
            )
        table = rows if usage.role in (WeightRole.TIED_EMBEDDING, WeightRole.EMBEDDING) else None
        return AscendWeight(AscendFormat.FLOAT, self._formatted(rows, tiles).mT, table=table)

    def _for_int8_inputs(self, matrix: QuantizedMatrix, usage: WeightUsage) -> AscendWeight:
        codes, scales = matrix.qweight.to(self._device), matrix.scales[..., 0]
        experts = usage.role is WeightRole.EXPERTS
        tiles = self._nz_mode > 0 and not usage.movable
        tiles = tiles and (not experts or _fills_whole_tiles(codes.mT))
        if self._chip.nz_transposed:
            codes = self._formatted(codes, tiles).mT
        else:
            codes = self._formatted(codes.mT, tiles)
        # For bfloat16 results, the grouped multiply takes its scales in that type.
        dtype = usage.dtype if experts and usage.dtype == torch.bfloat16 else torch.float32
        if matrix.input_scale_offset is None:
            # The fused kernel reads float32, though its page and its host code allow bfloat16.
            for_swiglu = self._sent(scales, torch.float32) if experts and tiles else None
            return AscendWeight(
                AscendFormat.W8A8_DYNAMIC, codes, self._sent(scales, dtype), for_swiglu
            )

        # `npu_quantize` takes both in the inputs' type. The product's scales and its correction
        # follow from the rounded values, so that the rounding cancels.
        input_dtype = torch.float32 if experts else usage.dtype
        scale, offset = matrix.input_scale_offset.split(1, dim=-1)
        multiplier = scale.reciprocal().clamp(max=torch.finfo(input_dtype).max).to(input_dtype)
        offset = offset.to(input_dtype)
        correction = matrix.qweight.sum(-1, dtype=torch.int32) * -offset.int()
        scales = self._sent(scales / multiplier.float(), dtype)
        if not experts:
            multiplier, offset = (each.expand(matrix.shape[-1]) for each in (multiplier, offset))
            if usage.dtype == torch.float16:
                # The multiply would do this at every call, and truncate.
                scales = torch_npu.npu_trans_quant_param(scales, None, 1)
        return AscendWeight(
            AscendFormat.W8A8_STATIC,
            codes,
            scales,
            input_multiplier=self._sent(multiplier, input_dtype),
            input_offset=self._sent(offset, input_dtype),
            correction=self._sent(correction, torch.int32),
        )

    def _for_float_inputs(self, matrix: QuantizedMatrix, usage: WeightUsage) -> AscendWeight:
        """In ND, since the multiply takes NZ only within the vendor's own graph compiler."""
        codes = matrix.qweight.to(self._device).mT.contiguous()
        if matrix.bits == 4:
            codes = self._packed_in_int32(codes)
        zeros = torch.zeros_like(matrix.scales) if matrix.zeros is None else matrix.zeros
        return AscendWeight(
            AscendFormat.WEIGHT_ONLY,
            codes,
            group_scales=self._sent(matrix.scales.mT, usage.dtype),
            group_offsets=self._sent(-zeros.mT, usage.dtype),
            order=None if matrix.perm is None else self._sent(matrix.perm, torch.int32),
        )

    def _packed_in_int32(self, codes: Tensor) -> Tensor:
        columns = codes.shape[-1]
        if not self._chip.has("npu_convert_weight_to_int4pack") or columns % _CODES_IN_INT32:
            self._log("does not multiply some int4 weights, so Piton converts those to int8")
            return codes
        packed = torch_npu.npu_convert_weight_to_int4pack(codes.view(-1, columns).int())
        return packed.view(*codes.shape[:-1], -1)

    def _formatted(self, matrix: Tensor, tiles: bool) -> Tensor:
        plain = matrix.contiguous()
        return (
            torch_npu.npu_format_cast(plain, NZ) if tiles and 1 not in plain.shape[-2:] else plain
        )

    def _sent(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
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
