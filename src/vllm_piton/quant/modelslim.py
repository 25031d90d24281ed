"""Loads checkpoints from Ascend's ModelSlim (`--quantization ascend`).

A description file next to the weights names each tensor's scheme. C8 is an int8 KV cache with
calibrated per-channel scales.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_piton.quant import minifloat
from vllm_piton.quant.checkpoint import FLOAT_DTYPES, Checkpoint, StoredModule
from vllm_piton.quant.format import (
    OTHER_CHECKPOINT,
    CheckpointFormat,
    checked_group_size,
    has_quantized_weight,
    integer_outline,
    locate_bytes,
    nonzero_or_none,
    read_static_input_range,
    with_act_quant,
    with_scales_read,
)
from vllm_piton.quant.input_transforms import TRANSFORM_TENSORS, fold_transforms, has_transform
from vllm_piton.quant.matrix import ActivationQuant, Matrix, QuantizedMatrix
from vllm_piton.quant.unread import locate_weights

DESCRIPTION_FILE = "quant_model_description.json"
WEIGHT_FILE_PATTERN = "quant_model_weight*"

# W8A8_MIX has scales for static and for dynamic activations. Dynamic is used, as the more accurate.
_INTEGER_SCHEMES = (
    *("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16"),
    *("W4A8", "W4A8_DYNAMIC", "W4A16", "W4A4_DYNAMIC"),
)
_MINIFLOAT_SCHEMES = (
    *("WFP8AFP8_DYNAMIC", "W8A8FP8_DYNAMIC", "W8A8_MXFP8"),
    *("W4A16_MXFP4", "W4A8_MXFP", "W4A4_MXFP4", "W4A4_MXFP4_DUALSCALE"),
)
# Part of the name of a scheme whose inputs FlatQuant transforms.
_FLATQUANT = "_FLATQUANT"
# In the checkpoint of a rotated model, the matrix for the input of its MTP layer.
MTP_ROTATION = "rot"
_KV_CACHE_PARTS = ("kv_cache_scale", "kv_cache_offset")


class ModelSlim(CheckpointFormat):
    """Decodes ModelSlim weights, by the schemes in `quant_model_description.json`."""

    marker_tensors = ("deq_scale", "quant_bias", "weight_scale")
    other_tensors = (
        *("input_scale", "input_offset", "weight_offset", "scale_bias", "weight_dual_scale"),
        *("weight_scale_second", "weight_offset_second", *_KV_CACHE_PARTS, *TRANSFORM_TENSORS),
    )

    def __init__(self, description: Mapping[str, Any], file: object) -> None:
        """`description` is the parsed description file, and `file` its name for error messages."""
        self._description, self._file = description, file

    @property
    def rotation_file(self) -> str | None:
        """The file with the matrix by which QuaRot has rotated the hidden states, if it has."""
        quarot = (self._description.get("optional") or {}).get("quarot") or {}
        return quarot.get("rotation_map", {}).get("global_rotation")

    @property
    def rotates_mtp_input(self) -> bool:
        """Whether the MTP layer's input must be multiplied by the module `MTP_ROTATION`."""
        return bool(self._description.get("is_rot_used"))

    def is_quantized(self, module: StoredModule) -> bool:
        scheme = self._description.get(f"{module.name}.weight", "FLOAT")
        is_encoded = scheme != "FLOAT" or has_quantized_weight(module) or has_transform(module)
        return is_encoded and not _is_norm_copy(module)

    def check(self, module: StoredModule) -> None:
        self._scheme(module)
        super().check(module)

    def hides_tensor(self, module: StoredModule, part: str) -> bool:
        # Smoothing can give a norm a bias that the model has no parameter for.
        is_norm_bias = (
            part == "bias" and "weight" in module and len(module.info("weight").shape) == 1
        )
        is_attention_scale = module.name.endswith((".fa_q", ".fa_k", ".fa_v"))
        is_extra = _is_norm_copy(module) or module.name == MTP_ROTATION
        return is_norm_bias or is_attention_scale or part in _KV_CACHE_PARTS or is_extra

    def shape(self, module: StoredModule) -> tuple[int, int]:
        if self._scheme(module) in _MINIFLOAT_SCHEMES:
            return minifloat.shape(module)
        (n, k), packed_dim = module.matrix_shape("weight"), self._packed_dim(module)
        return n * (2 if packed_dim == 0 else 1), k * (2 if packed_dim == 1 else 1)

    def qweight_bytes(self, module: StoredModule) -> int:
        scheme = self._scheme(module)
        is_int4 = scheme.startswith("W4") and scheme in _INTEGER_SCHEMES
        is_unpacked_int4 = is_int4 and self._packed_dim(module) is None
        return super().qweight_bytes(module) // (2 if is_unpacked_int4 else 1)

    def outline(self, module: StoredModule) -> QuantizedMatrix | None:
        scheme, (n, k) = self._scheme(module), self.shape(module)
        if scheme == "FLOAT" or has_transform(module):
            return None
        if scheme in _MINIFLOAT_SCHEMES:
            return minifloat.outline(module)
        parts = (module.parts.get(f"weight_scale{level}") for level in ("", "_second"))
        num_groups = max((math.prod(x.shape) // n for x in parts if x), default=1)
        outline = integer_outline((n, k), 4 if scheme.startswith("W4") else 8, max(num_groups, 1))
        return with_act_quant(outline, _act_quant(scheme))

    def decode(self, module: StoredModule) -> Matrix:
        scheme = self._scheme(module)
        if scheme == "FLOAT":
            matrix: Matrix = module.read_floats("weight", self.shape(module))
        elif scheme in _MINIFLOAT_SCHEMES:
            matrix = _with_dual_scale(module, minifloat.decode(module))
        else:
            matrix = self._decode_integers(module)
        return fold_transforms(module, matrix)

    def _decode_integers(self, module: StoredModule) -> QuantizedMatrix:
        scheme, (n, k) = self._scheme(module), self.shape(module)
        bits = 4 if scheme.startswith("W4") else 8
        if (dim := self._packed_dim(module)) is None:
            unread = locate_bytes(module, (n, k), bits)
        else:
            module.matching_shape("weight", (torch.int8,), module.matrix_shape("weight"))
            order = (0, 1) if dim == 0 else None
            unread = locate_weights(module, "weight", (n, k), 4, is_signed=True, output_order=order)
        qweight = unread.outline(torch.int8)
        if scheme == "W8A8":
            scale_offset = read_static_input_range(module, "input_offset")
            scales = _read_deq_scale(module, n)[:, None] / scale_offset[0]
            return QuantizedMatrix(
                qweight,
                scales,
                8,
                k,
                ActivationQuant.STATIC,
                input_scale_offset=scale_offset,
                unread=unread,
            )

        scales, zeros = _read_scales_and_zeros(module, "", n, k)
        if "weight_scale_second" in module:
            if zeros.any():
                raise module.error("weight_offset", "is not zero under a second level of scales")
            group_scales, zeros = _read_scales_and_zeros(module, "_second", n, k)
            scales = scales * group_scales
        group_size = checked_group_size(module, "weight_scale", k // scales.shape[1], k)
        return QuantizedMatrix(
            qweight,
            scales,
            bits,
            group_size,
            _act_quant(scheme),
            nonzero_or_none(zeros),
            unread=unread,
        )

    def bias(self, module: StoredModule, size: int) -> Tensor | None:
        """Read a module's bias as float32 [size], or return None if it has none.

        Static W8A8 stores `quant_bias`: the bias minus what the input offset adds to each sum.
        """
        if not self.is_quantized(module) or self._scheme(module) != "W8A8":
            return super().bias(module, size)
        matrix = self._decode_integers(module).loaded()
        assert matrix.input_scale_offset is not None
        dtypes = torch.int32, torch.int64, *FLOAT_DTYPES
        quant_bias = module.read("quant_bias", dtypes, (size,)).double()
        offset_term = matrix.qweight.sum(dim=1).double() * matrix.input_scale_offset[1]
        return ((quant_bias + offset_term) * _read_deq_scale(module, size)).float()

    def _scheme(self, module: StoredModule) -> str:
        scheme = self._description.get(f"{module.name}.weight")
        if scheme in (None, "FLOAT"):
            if has_quantized_weight(module):
                raise module.error("weight", f"is quantized, but {self._file} gives it no scheme")
            return "FLOAT"
        if _FLATQUANT in str(scheme) and not has_transform(module):
            raise module.error("right_trans", "is missing")
        known = *_INTEGER_SCHEMES, *_MINIFLOAT_SCHEMES
        if (base := str(scheme).replace(_FLATQUANT, "")) not in known:
            raise module.error(
                "weight",
                f"has the scheme {scheme!r} in {self._file}, which Piton does not read. It reads "
                f"FLOAT, {', '.join(known)}",
                OTHER_CHECKPOINT,
            )
        return base

    def _packed_dim(self, module: StoredModule) -> int | None:
        """Return the dimension along which a byte holds two int4 weights, if it does."""
        scheme = self._scheme(module)
        if not scheme.startswith(("W4A8", "W4A16")) or "version" not in self._description:
            return None
        is_per_channel = module.info("weight_scale").shape[1:] in ((), (1,))
        return 1 if scheme == "W4A16" and is_per_channel else 0


def _act_quant(scheme: str) -> ActivationQuant:
    if scheme == "W8A8":
        return ActivationQuant.STATIC
    # The activations of W4A4 get 8 bits, which hold all that its 4 would.
    return ActivationQuant.NONE if scheme.endswith("A16") else ActivationQuant.PER_TOKEN


def _with_dual_scale(module: StoredModule, matrix: Matrix) -> Matrix:
    """Multiply the scales of MXFP4 by any float scales that longer groups of inputs have."""
    if "weight_dual_scale" not in module or isinstance(matrix, Tensor):
        return matrix
    matrix = with_scales_read(module, matrix)
    n, num_groups = matrix.scales.shape
    num_outer = max(math.prod(module.info("weight_dual_scale").shape) // n, 1)
    outer = module.read_floats("weight_dual_scale", (n, num_outer))
    # Both group sizes are powers of two, and the last outer group may be short.
    ratio = 1 << (-(-num_groups // num_outer) - 1).bit_length()
    scales = matrix.scales * outer.repeat_interleave(ratio, dim=1)[:, :num_groups]
    return replace(matrix, scales=scales, channel_scales=None)


def layers_with_kv_cache_scales(checkpoint: Checkpoint) -> set[str]:
    """Return the names of the attention modules that are calibrated for an int8 KV cache."""
    return {
        name.rpartition(".")[0]
        for name, module in checkpoint.modules.items()
        if any(part in module for part in _KV_CACHE_PARTS)
    }


def read_kv_cache_scales(
    checkpoint: Checkpoint, attention: str, num_kv_heads: int, *head_sizes: int
) -> Tensor:
    """Read the int8 KV cache calibration of the module `attention`, given K's and V's head sizes.

    Return float32 [2, num_kv_heads, head_size + head_size_v]: the scales, and then the offsets.
    """
    tables = []
    for projection, head_size in zip(("k_proj", "v_proj"), head_sizes, strict=True):
        module = checkpoint.module(f"{attention}.{projection}")
        shape = (num_kv_heads * head_size,)
        scales, offsets = (module.read_floats(part, shape) for part in _KV_CACHE_PARTS)
        if not (scales > 0).all():
            raise module.damaged("kv_cache_scale", "is not positive")
        tables.append(torch.stack((scales, offsets)).view(2, num_kv_heads, head_size))
    return torch.cat(tables, dim=-1)


def _is_norm_copy(module: StoredModule) -> bool:
    """Return whether `module` is the duplicate that early versions store of a smoothed norm."""
    return module.name.endswith("norm.module")


def _read_deq_scale(module: StoredModule, n: int) -> Tensor:
    if module.info("deq_scale").dtype != torch.int64:
        return module.read_floats("deq_scale", (n,))
    # For a float16 model, each int64 holds the bits of a float32, as the NPU's operator takes them.
    scales = module.read("deq_scale", (torch.int64,), (n,)).int().view(torch.float32)
    if not scales.isfinite().all():
        raise module.damaged("deq_scale", "holds NaN or infinity")
    return scales


def _read_scales_and_zeros(
    module: StoredModule, suffix: str, n: int, k: int
) -> tuple[Tensor, Tensor]:
    stored = module.info(f"weight_scale{suffix}").shape
    num_groups = stored[1] if len(stored) == 2 and stored[1] and k % stored[1] == 0 else 1
    scales = module.read_floats(f"weight_scale{suffix}", (n, num_groups))
    return scales, module.read_floats(f"weight_offset{suffix}", (n, num_groups))
