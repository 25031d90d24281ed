"""GPTQ: the matrix is transposed, with consecutive inputs in a word."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import BaseModel

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import (
    CheckpointFormat,
    checked_group_size,
    matches_pattern,
    nonzero_or_none,
    read_act_order,
    to_signed,
    unpack_bits,
)
from vllm_piton.quant.matrix import QuantizedMatrix


class _Override(BaseModel):
    bits: Literal[4, 8] | None = None
    group_size: int | None = None


class Config(BaseModel):
    bits: Literal[4, 8]
    group_size: int = -1
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    # By a pattern of module names.
    dynamic: Mapping[str, _Override] | None = None


class Gptq(CheckpointFormat):
    marker_tensors = ("qweight", "qzeros", "g_idx")

    def __init__(self, config: Config) -> None:
        self._config = config

    def shape(self, module: StoredModule) -> tuple[int, int]:
        words, columns = module.matrix_shape("qweight")
        return columns, words * 32 // self._sizes(module)[0]

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        (columns, depth), (bits, group) = self.shape(module), self._sizes(module)
        group = checked_group_size(module, "scales", group, depth)
        groups = -(-depth // group)
        words = module.read("qweight", (torch.int32,), module.matrix_shape("qweight"))
        codes = to_signed(unpack_bits(words.T, bits), bits)

        words = module.read("qzeros", (torch.int32,), (groups, -(-columns * bits // 32)))
        zeros = unpack_bits(words, bits)[:, :columns]
        if self._config.checkpoint_format == "gptq":
            # The first version stores each zero less one.
            zeros = (zeros + 1) & (1 << bits) - 1
        if self._config.desc_act:
            module.info("g_idx")
        order = read_act_order(module, "g_idx", depth, group)
        return QuantizedMatrix(
            codes if order is None else codes[:, order],
            module.read_floats("scales", (groups, columns)).T,
            bits,
            group,
            zeros=nonzero_or_none(to_signed(zeros, bits).T),
            perm=order,
        )

    def _sizes(self, module: StoredModule) -> tuple[int, int]:
        config = self._config
        for pattern, own in (config.dynamic or {}).items():
            if not pattern.startswith("-:") and matches_pattern(pattern.removeprefix("+:"), module):
                return own.bits or config.bits, own.group_size or config.group_size
        return config.bits, config.group_size
