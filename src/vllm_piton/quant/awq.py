"""AWQ, in its GEMM layout: the matrix is transposed, with eight columns in a word."""

from typing import Annotated, Literal

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field
from torch import Tensor

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import (
    CheckpointFormat,
    checked_group_size,
    nonzero_or_none,
    to_signed,
    unpack_bits,
)
from vllm_piton.quant.matrix import QuantizedMatrix

# The field of a word that holds each of its columns.
_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)


class Config(BaseModel):
    bits: Literal[4] = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())] = "gemm"


class Awq(CheckpointFormat):
    marker_tensors = ("qweight", "qzeros")

    def __init__(self, config: Config) -> None:
        self._group = config.group_size

    def shape(self, module: StoredModule) -> tuple[int, int]:
        depth, words = module.matrix_shape("qweight")
        return 8 * words, depth

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        columns, depth = self.shape(module)
        group = checked_group_size(module, "scales", self._group, depth)
        groups = -(-depth // group)

        def fields(part: str, rows: int) -> Tensor:
            words = module.read(part, (torch.int32,), (rows, columns // 8))
            return to_signed(unpack_bits(words, 4, _FIELDS), 4).T

        scales, zeros = module.read_floats("scales", (groups, columns)).T, fields("qzeros", groups)
        return QuantizedMatrix(
            fields("qweight", depth), scales, 4, group, zeros=nonzero_or_none(zeros)
        )
