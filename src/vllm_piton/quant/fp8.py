"""Loads FP8 (E4M3) checkpoints, with DeepSeek's block scales or per-tensor or per-channel scales.

DeepSeek V4 stores its experts in FP4. They are widened to FP8, which holds every FP4 value exactly.
"""

from typing import Literal

import torch
from pydantic import BaseModel, PositiveInt

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import (
    OTHER_CHECKPOINT,
    CheckpointFormat,
    has_quantized_weight,
    read_block_scales,
    unpack_bits,
)
from vllm_piton.quant.matrix import QuantizedMatrix

_FP4_MAGNITUDES, _FP4_GROUP_SIZE = (0, 0.5, 1, 1.5, 2, 3, 4, 6), 32


class Config(BaseModel):
    """The supported values of an FP8 `quantization_config`."""

    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


def _is_fp4(module: StoredModule) -> bool:
    return "scale" in module and module.info("weight").dtype in (torch.int8, torch.uint8)


def _read_fp4_as_fp8(module: StoredModule) -> torch.Tensor:
    pairs = module.read("weight", (torch.int8, torch.uint8), module.matrix_shape("weight"))
    values = torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in _FP4_MAGNITUDES])
    return values.to(torch.float8_e4m3fn)[unpack_bits(pairs, 4).int()]


class Float8(CheckpointFormat):
    """Decodes FP8 weights (`quant_method: fp8`), and the FP4 experts of DeepSeek V4."""

    marker_tensors = ("weight_scale_inv", "weight_scale")

    def __init__(self, config: Config) -> None:
        self._block_size = config.weight_block_size

    def is_quantized(self, module: StoredModule) -> bool:
        return has_quantized_weight(module) or super().is_quantized(module)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        n, stored_k = super().shape(module)
        return n, stored_k * (2 if _is_fp4(module) else 1)

    def qweight_bytes(self, module: StoredModule) -> int:
        return super().qweight_bytes(module) * (2 if _is_fp4(module) else 1)

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        n, k = shape = self.shape(module)
        if "scale" in module and module.info("scale").dtype is torch.uint8:
            raise module.error("scale", "holds plain bytes, not floats", OTHER_CHECKPOINT)
        if _is_fp4(module):
            scales, group_size = read_block_scales(module, "scale", shape, (1, _FP4_GROUP_SIZE))
            return QuantizedMatrix(_read_fp4_as_fp8(module), scales, 8, group_size)
        qweight = module.read("weight", (torch.float8_e4m3fn,), shape)
        if self._block_size:
            # Despite its name, `weight_scale_inv` multiplies the quantized weights.
            part = "scale" if "scale" in module else "weight_scale_inv"
            scales, group_size = read_block_scales(module, part, shape, self._block_size)
            return QuantizedMatrix(qweight, scales, 8, group_size)
        scales = module.read_floats("weight_scale", (1, 1), (n, 1))
        return QuantizedMatrix(qweight, scales.expand(n, 1), 8, k)
