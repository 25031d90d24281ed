"""Loads GPTQ checkpoints: 4- or 8-bit weights with group scales, with or without act-order.

`qweight` is int32 [K * bits / 32, N], with consecutive input channels in each word. `qzeros` is
int32 [num_groups, N * bits / 32], and `scales` is [num_groups, N].
"""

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
from vllm_piton.quant.unread import locate_weights


class _Override(BaseModel):
    bits: Literal[4, 8] | None = None
    group_size: int | None = None


class Config(BaseModel):
    """The supported values of a GPTQ `quantization_config`."""

    bits: Literal[4, 8]
    group_size: int = -1
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    # Per-module overrides, keyed by a regex on the module's name.
    dynamic: Mapping[str, _Override] | None = None


class Gptq(CheckpointFormat):
    """Decodes GPTQ weights (`quant_method: gptq`)."""

    marker_tensors = ("qweight", "qzeros", "g_idx")
    other_tensors = ("scales",)

    def __init__(self, config: Config) -> None:
        self._config = config

    def shape(self, module: StoredModule) -> tuple[int, int]:
        num_words, n = module.matrix_shape("qweight")
        return n, num_words * 32 // self._bits_and_group_size(module)[0]

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        (n, k), (bits, group_size) = self.shape(module), self._bits_and_group_size(module)
        group_size = checked_group_size(module, "scales", group_size, k)
        num_groups = -(-k // group_size)
        module.matching_shape("qweight", (torch.int32,), module.matrix_shape("qweight"))
        unread = locate_weights(module, "qweight", (n, k), bits, is_transposed=True)

        words = module.read("qzeros", (torch.int32,), (num_groups, -(-n * bits // 32)))
        zeros = unpack_bits(words, bits)[:, :n]
        if self._config.checkpoint_format == "gptq":
            # Version 1 of the format stores each zero point minus one.
            zeros = (zeros + 1) & (1 << bits) - 1
        if self._config.desc_act:
            module.info("g_idx")  # Raises if it is missing.
        perm = read_act_order(module, "g_idx", k, group_size)
        return QuantizedMatrix(
            unread.outline(torch.int8),
            module.view_floats("scales", (num_groups, n)).T,
            bits,
            group_size,
            zeros=nonzero_or_none(to_signed(zeros, bits).T),
            perm=perm,
            unread=unread if perm is None else unread.take_inputs(perm),
        )

    def _bits_and_group_size(self, module: StoredModule) -> tuple[int, int]:
        config = self._config
        for pattern, override in (config.dynamic or {}).items():
            if not pattern.startswith("-:") and matches_pattern(pattern.removeprefix("+:"), module):
                return override.bits or config.bits, override.group_size or config.group_size
        return config.bits, config.group_size
