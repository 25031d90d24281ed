"""Ascend's ModelSlim. A description file gives each tensor's scheme."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_piton.errors import StartupError
from vllm_piton.quant.checkpoint import FLOAT_DTYPES, Checkpoint, StoredModule
from vllm_piton.quant.format import (
    OTHER_CHECKPOINT,
    CheckpointFormat,
    checked_group_size,
    has_quantized_weight,
    nonzero_or_none,
    read_static_input_range,
)
from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix

DESCRIPTION_FILE = "quant_model_description.json"
WEIGHT_FILE_PATTERN = "quant_model_weight*"

# W8A8_MIX has the scales of both static and dynamic rounding. The latter is the closer.
_SCHEMES = ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16", "W4A8_DYNAMIC", "W4A8")
_CACHE_PARTS = ("kv_cache_scale", "kv_cache_offset")


class ModelSlim(CheckpointFormat):
    marker_tensors = ("deq_scale", "quant_bias", "weight_scale")

    def __init__(self, description: Mapping[str, Any], file: object) -> None:
        self._description, self._file = description, file
        if isinstance(metadata := description.get("metadata"), dict) and metadata.get("quarot"):
            raise StartupError(
                f"{file} needs the activations rotated (metadata.quarot), which Piton does not do. "
                + OTHER_CHECKPOINT
            )

    def is_quantized(self, module: StoredModule) -> bool:
        scheme = self._description.get(f"{module.name}.weight", "FLOAT")
        return not _is_norm_copy(module) and (scheme != "FLOAT" or has_quantized_weight(module))

    def hides_tensor(self, module: StoredModule, part: str) -> bool:
        # Smoothing can give a norm a bias that the model has no place for.
        of_norm = part == "bias" and "weight" in module and len(module.info("weight").shape) == 1
        of_attention = module.name.endswith((".fa_q", ".fa_k", ".fa_v"))
        return of_norm or of_attention or part in _CACHE_PARTS or _is_norm_copy(module)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        columns, depth = module.matrix_shape("weight")
        return columns * (2 if self._is_packed(module) else 1), depth

    def qweight_bytes(self, module: StoredModule) -> int:
        is_int4 = str(self._description.get(f"{module.name}.weight")).startswith("W4")
        return super().qweight_bytes(module) // (
            2 if is_int4 and not self._is_packed(module) else 1
        )

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        scheme, (columns, depth) = self._scheme(module), self.shape(module)
        codes = module.read("weight", (torch.int8,), module.matrix_shape("weight"))
        if scheme == "W8A8":
            input_scale_offset = read_static_input_range(module, "input_offset")
            scales = _output_scales(module, columns)[:, None] / input_scale_offset[0]
            return QuantizedMatrix(
                codes,
                scales,
                8,
                depth,
                ActivationQuant.STATIC,
                input_scale_offset=input_scale_offset,
            )

        if self._is_packed(module):
            codes = torch.stack((codes << 4 >> 4, codes >> 4), dim=1).flatten(0, 1)
        bits = 4 if scheme.startswith("W4") else 8
        if bits == 4 and not -8 <= codes.min() <= codes.max() <= 7:
            raise module.error("weight", "holds more than 4 bits")
        scales, zeros = _by_group(module, "", columns, depth)
        if "weight_scale_second" in module:
            if zeros.any():
                raise module.error("weight_offset", "is not zero under a second level of scales")
            finer, zeros = _by_group(module, "_second", columns, depth)
            scales = scales * finer
        group = checked_group_size(module, "weight_scale", depth // scales.shape[1], depth)
        rounding = ActivationQuant.NONE if scheme == "W8A16" else ActivationQuant.PER_TOKEN
        return QuantizedMatrix(codes, scales, bits, group, rounding, nonzero_or_none(zeros))

    def bias(self, module: StoredModule, size: int) -> Tensor | None:
        """`quant_bias` holds the layer's bias, less what the input's offset adds to the sums."""
        if not self.is_quantized(module) or self._scheme(module) != "W8A8":
            return super().bias(module, size)
        matrix = self.decode(module)
        assert matrix.input_scale_offset is not None
        stored = module.read(
            "quant_bias", (torch.int32, torch.int64, *FLOAT_DTYPES), (size,)
        ).double()
        added = matrix.qweight.sum(dim=1).double() * matrix.input_scale_offset[1]
        return ((stored + added) * _output_scales(module, size)).float()

    def _scheme(self, module: StoredModule) -> str:
        scheme = self._description.get(f"{module.name}.weight")
        if scheme in (None, "FLOAT"):
            raise module.error("weight", f"is quantized, but {self._file} gives it no scheme")
        if scheme not in _SCHEMES:
            raise module.error(
                "weight",
                f"has the scheme {scheme!r} in {self._file}, but Piton reads only FLOAT, "
                + ", ".join(_SCHEMES),
                OTHER_CHECKPOINT,
            )
        return scheme

    def _is_packed(self, module: StoredModule) -> bool:
        """Descriptions without a version have one 4-bit code in each byte."""
        return self._scheme(module).startswith("W4") and "version" in self._description


def layers_with_kv_cache_scales(checkpoint: Checkpoint) -> set[str]:
    """The attention modules that are calibrated for an int8 cache."""
    modules = checkpoint.modules.items()
    return {
        name.rpartition(".")[0]
        for name, own in modules
        if any(part in own for part in _CACHE_PARTS)
    }


def read_kv_cache_scales(
    checkpoint: Checkpoint, attention: str, heads: int, *widths: int
) -> Tensor:
    """The channel scales of an attention module's int8 cache, as the operators take them."""
    tables = []
    for projection, width in zip(("k_proj", "v_proj"), widths, strict=True):
        module = checkpoint.module(f"{attention}.{projection}")
        scales, offsets = (module.read_floats(part, (heads * width,)) for part in _CACHE_PARTS)
        if not (scales > 0).all():
            raise module.error("kv_cache_scale", "is not positive")
        tables.append(torch.stack((scales, offsets)).view(2, heads, width))
    return torch.cat(tables, dim=-1)


def _is_norm_copy(module: StoredModule) -> bool:
    """Early versions store a smoothed norm twice."""
    return module.name.endswith("norm.module")


def _output_scales(module: StoredModule, columns: int) -> Tensor:
    if module.info("deq_scale").dtype != torch.int64:
        return module.read_floats("deq_scale", (columns,))
    # The bits of a float32, as a float16 model's operator takes them.
    scales = module.read("deq_scale", (torch.int64,), (columns,)).int().view(torch.float32)
    if not scales.isfinite().all():
        raise module.error("deq_scale", "holds NaN or infinity")
    return scales


def _by_group(module: StoredModule, level: str, columns: int, depth: int) -> tuple[Tensor, Tensor]:
    stored = module.info(f"weight_scale{level}").shape
    groups = stored[1] if len(stored) == 2 and stored[1] and depth % stored[1] == 0 else 1
    shape = columns, groups
    return module.read_floats(f"weight_scale{level}", shape), module.read_floats(
        f"weight_offset{level}", shape
    )
