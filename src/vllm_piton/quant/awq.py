"""Loads AWQ checkpoints in AutoAWQ's GEMM layout: 4-bit weights with group scales and zero points.

`qweight` is int32 [K, N / 8] and `qzeros` is int32 [num_groups, N / 8], with eight output channels
in each word. `scales` is [num_groups, N].
"""

from typing import Annotated, Literal

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import (
    CheckpointFormat,
    checked_group_size,
    nonzero_or_none,
    to_signed,
    unpack_bits,
)
from vllm_piton.quant.matrix import QuantizedMatrix
from vllm_piton.quant.unread import locate_weights

# The nibble that holds each of a word's eight output channels.
_NIBBLE_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


class Config(BaseModel):
    """The supported values of an AWQ `quantization_config`."""

    bits: Literal[4] = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())] = "gemm"


class Awq(CheckpointFormat):
    """Decodes AWQ weights (`quant_method: awq`)."""

    marker_tensors = ("qweight", "qzeros")
    other_tensors = ("scales",)

    def __init__(self, config: Config) -> None:
        self._group_size = config.group_size

    def shape(self, module: StoredModule) -> tuple[int, int]:
        k, num_words = module.matrix_shape("qweight")
        return 8 * num_words, k

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        n, k = self.shape(module)
        group_size = checked_group_size(module, "scales", self._group_size, k)
        num_groups = -(-k // group_size)
        scales = module.view_floats("scales", (num_groups, n)).T
        words = module.read("qzeros", (torch.int32,), (num_groups, n // 8))
        zeros = nonzero_or_none(to_signed(unpack_bits(words, 4, _NIBBLE_ORDER), 4).T)
        module.matching_shape("qweight", (torch.int32,), (k, n // 8))
        unread = locate_weights(
            module, "qweight", (n, k), 4, is_transposed=True, output_order=_NIBBLE_ORDER
        )
        return QuantizedMatrix(
            unread.outline(torch.int8), scales, 4, group_size, zeros=zeros, unread=unread
        )
