"""Float8 weights with a scale for each block, as DeepSeek publishes them, or for each tensor."""

from typing import Literal

import torch
from pydantic import BaseModel, PositiveInt

from vllm_piton.quant.files import StoredModule
from vllm_piton.quant.format import Format, block_scales, holds_codes
from vllm_piton.quant.matrix import QuantizedMatrix


class Config(BaseModel):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


class Float8(Format):
    marks = ("weight_scale_inv", "weight_scale")

    def __init__(self, config: Config) -> None:
        self._block = config.weight_block_size

    def claims(self, module: StoredModule) -> bool:
        return holds_codes(module) or super().claims(module)

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        columns, depth = shape = self.shape(module)
        codes = module.read("weight", (torch.float8_e4m3fn,), shape)
        if self._block:
            # Despite its name, it multiplies.
            scales, group = block_scales(module, "weight_scale_inv", shape, self._block)
            return QuantizedMatrix(codes, scales, 8, group)
        scales = module.numbers("weight_scale", (1, 1), (columns, 1))
        return QuantizedMatrix(codes, scales.expand(columns, 1), 8, depth)
