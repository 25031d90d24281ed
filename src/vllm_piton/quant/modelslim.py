"""Loads checkpoints from Ascend's ModelSlim (`--quantization ascend`): W8A8, W8A16, W4A8 and C8.

A description file next to the weights names each tensor's scheme. C8 is an int8 KV cache with
calibrated per-channel scales.
"""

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

# W8A8_MIX has scales for static and for dynamic activations. Dynamic is used, as the more accurate.
_SCHEMES = ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16", "W4A8_DYNAMIC", "W4A8")
_KV_CACHE_PARTS = ("kv_cache_scale", "kv_cache_offset")


class ModelSlim(CheckpointFormat):
    """Decodes ModelSlim weights, by the schemes in `quant_model_description.json`."""

    marker_tensors = ("deq_scale", "quant_bias", "weight_scale")

    def __init__(self, description: Mapping[str, Any], file: object) -> None:
        """`description` is the parsed description file, and `file` its name for error messages."""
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
        # Smoothing can give a norm a bias that the model has no parameter for.
        is_norm_bias = (
            part == "bias" and "weight" in module and len(module.info("weight").shape) == 1
        )
        is_attention_scale = module.name.endswith((".fa_q", ".fa_k", ".fa_v"))
        return (
            is_norm_bias or is_attention_scale or part in _KV_CACHE_PARTS or _is_norm_copy(module)
        )

    def shape(self, module: StoredModule) -> tuple[int, int]:
        stored_n, k = module.matrix_shape("weight")
        return stored_n * (2 if self._is_packed(module) else 1), k

    def qweight_bytes(self, module: StoredModule) -> int:
        is_int4 = str(self._description.get(f"{module.name}.weight")).startswith("W4")
        is_unpacked_int4 = is_int4 and not self._is_packed(module)
        return super().qweight_bytes(module) // (2 if is_unpacked_int4 else 1)

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        scheme, (n, k) = self._scheme(module), self.shape(module)
        qweight = module.read("weight", (torch.int8,), module.matrix_shape("weight"))
        if scheme == "W8A8":
            scale_offset = read_static_input_range(module, "input_offset")
            scales = _read_deq_scale(module, n)[:, None] / scale_offset[0]
            return QuantizedMatrix(
                qweight, scales, 8, k, ActivationQuant.STATIC, input_scale_offset=scale_offset
            )

        if self._is_packed(module):
            qweight = torch.stack((qweight << 4 >> 4, qweight >> 4), dim=1).flatten(0, 1)
        bits = 4 if scheme.startswith("W4") else 8
        if bits == 4 and not -8 <= qweight.min() <= qweight.max() <= 7:
            raise module.error("weight", "holds more than 4 bits")
        scales, zeros = _read_scales_and_zeros(module, "", n, k)
        if "weight_scale_second" in module:
            if zeros.any():
                raise module.error("weight_offset", "is not zero under a second level of scales")
            group_scales, zeros = _read_scales_and_zeros(module, "_second", n, k)
            scales = scales * group_scales
        group_size = checked_group_size(module, "weight_scale", k // scales.shape[1], k)
        act_quant = ActivationQuant.NONE if scheme == "W8A16" else ActivationQuant.PER_TOKEN
        return QuantizedMatrix(qweight, scales, bits, group_size, act_quant, nonzero_or_none(zeros))

    def bias(self, module: StoredModule, size: int) -> Tensor | None:
        """Read a module's bias as float32 [size], or return None if it has none.

        Static W8A8 stores `quant_bias`: the bias minus what the input offset adds to each sum.
        """
        if not self.is_quantized(module) or self._scheme(module) != "W8A8":
            return super().bias(module, size)
        matrix = self.decode(module)
        assert matrix.input_scale_offset is not None
        dtypes = torch.int32, torch.int64, *FLOAT_DTYPES
        quant_bias = module.read("quant_bias", dtypes, (size,)).double()
        offset_term = matrix.qweight.sum(dim=1).double() * matrix.input_scale_offset[1]
        return ((quant_bias + offset_term) * _read_deq_scale(module, size)).float()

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
        """Return whether a byte holds two int4 weights. Unversioned checkpoints store only one."""
        return self._scheme(module).startswith("W4") and "version" in self._description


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
            raise module.error("kv_cache_scale", "is not positive")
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
        raise module.error("deq_scale", "holds NaN or infinity")
    return scales


def _read_scales_and_zeros(
    module: StoredModule, suffix: str, n: int, k: int
) -> tuple[Tensor, Tensor]:
    stored = module.info(f"weight_scale{suffix}").shape
    num_groups = stored[1] if len(stored) == 2 and stored[1] and k % stored[1] == 0 else 1
    scales = module.read_floats(f"weight_scale{suffix}", (n, num_groups))
    return scales, module.read_floats(f"weight_offset{suffix}", (n, num_groups))
