"""GPTQ: the matrix is transposed, with consecutive inputs in a word."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import BaseModel

from vllm_piton.quant.files import StoredModule
from vllm_piton.quant.format import (
    Format,
    centred,
    checked_group,
    is_named_by,
    order_of,
    unless_zero,
    unpacked,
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


class Gptq(Format):
    marks = ("qweight", "qzeros", "g_idx")

    def __init__(self, config: Config) -> None:
        self._config = config

    def shape(self, module: StoredModule) -> tuple[int, int]:
        words, columns = module.matrix_shape("qweight")
        return columns, words * 32 // self._sizes(module)[0]

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        (columns, depth), (bits, group) = self.shape(module), self._sizes(module)
        group = checked_group(module, "scales", group, depth)
        groups = -(-depth // group)
        words = module.read("qweight", (torch.int32,), module.matrix_shape("qweight"))
        codes = centred(unpacked(words.T, bits), bits)

        words = module.read("qzeros", (torch.int32,), (groups, -(-columns * bits // 32)))
        zeros = unpacked(words, bits)[:, :columns]
        if self._config.checkpoint_format == "gptq":
            # The first version stores each zero less one.
            zeros = (zeros + 1) & (1 << bits) - 1
        if self._config.desc_act:
            module.entry("g_idx")
        order = order_of(module, "g_idx", depth, group)
        return QuantizedMatrix(
            codes if order is None else codes[:, order],
            module.numbers("scales", (groups, columns)).T,
            bits,
            group,
            zeros=unless_zero(centred(zeros, bits).T),
            order=order,
        )

    def _sizes(self, module: StoredModule) -> tuple[int, int]:
        config = self._config
        for pattern, own in (config.dynamic or {}).items():
            if not pattern.startswith("-:") and is_named_by(pattern.removeprefix("+:"), module):
                return own.bits or config.bits, own.group_size or config.group_size
        return config.bits, config.group_size
