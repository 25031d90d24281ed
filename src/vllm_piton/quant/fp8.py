"""Float8 weights with a scale for each block, as DeepSeek publishes them, or for each tensor.

DeepSeek V4 has FP4 experts among them. Float8 holds their codes exactly.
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

_FP4_MAGNITUDES, _FP4_GROUP = (0, 0.5, 1, 1.5, 2, 3, 4, 6), 32


class Config(BaseModel):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


def _is_fp4(module: StoredModule) -> bool:
    return "scale" in module and module.info("weight").dtype in (torch.int8, torch.uint8)


def _widened(module: StoredModule) -> torch.Tensor:
    pairs = module.read("weight", (torch.int8, torch.uint8), module.matrix_shape("weight"))
    values = torch.tensor([sign * each for sign in (1, -1) for each in _FP4_MAGNITUDES])
    return values.to(torch.float8_e4m3fn)[unpack_bits(pairs, 4).int()]


class Float8(CheckpointFormat):
    marker_tensors = ("weight_scale_inv", "weight_scale")

    def __init__(self, config: Config) -> None:
        self._block = config.weight_block_size

    def is_quantized(self, module: StoredModule) -> bool:
        return has_quantized_weight(module) or super().is_quantized(module)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        columns, depth = super().shape(module)
        return columns, depth * (2 if _is_fp4(module) else 1)

    def qweight_bytes(self, module: StoredModule) -> int:
        return super().qweight_bytes(module) * (2 if _is_fp4(module) else 1)

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        columns, depth = shape = self.shape(module)
        if "scale" in module and module.info("scale").dtype is torch.uint8:
            raise module.error("scale", "holds plain bytes, not floats", OTHER_CHECKPOINT)
        if _is_fp4(module):
            scales, group = read_block_scales(module, "scale", shape, (1, _FP4_GROUP))
            return QuantizedMatrix(_widened(module), scales, 8, group)
        codes = module.read("weight", (torch.float8_e4m3fn,), shape)
        if self._block:
            # Despite its name, it multiplies.
            part = "scale" if "scale" in module else "weight_scale_inv"
            scales, group = read_block_scales(module, part, shape, self._block)
            return QuantizedMatrix(codes, scales, 8, group)
        scales = module.read_floats("weight_scale", (1, 1), (columns, 1))
        return QuantizedMatrix(codes, scales.expand(columns, 1), 8, depth)
