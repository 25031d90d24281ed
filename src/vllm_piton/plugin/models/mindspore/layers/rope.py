"""RoPE for MindSpore Cells, with the frequencies that transformers derives from a config."""

from copy import copy
from typing import Any

import mindspore
import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vllm.config import VllmConfig

from vllm_piton import ops
from vllm_piton.errors import StartupError
from vllm_piton.plugin.attention.kv_cache import max_seq_len
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.models.mindspore.layers.base import KernelLayer
from vllm_piton.plugin.models.mindspore.rank import Rank
from vllm_piton.plugin.models.mindspore.runtime import to_mindspore

# With any other `rope_type`, the frequencies depend on a request's length.
_SCALINGS = "linear", "llama3", "yarn"


def _frequencies(config: Any, rotary_size: int) -> tuple[Tensor, float]:
    """Return the inverse frequencies [rotary_size / 2], and the factor on cos and sin."""
    rope = config.rope_parameters
    if (kind := rope.get("rope_type", "default")) == "default":
        exponents = torch.arange(0, rotary_size, 2, dtype=torch.float32) / rotary_size
        return 1 / rope["rope_theta"] ** exponents, 1.0
    if kind not in _SCALINGS:
        raise StartupError(
            f"Piton's RoPE for MindSpore scales by {', '.join(_SCALINGS)}, and not by {kind}. "
            "Leave out --model-impl."
        )
    # transformers takes the rotated size to be `head_dim` times `partial_rotary_factor`.
    whole, sized = {"partial_rotary_factor": 1.0}, copy(config)
    vars(sized).update(whole, head_dim=rotary_size, rope_parameters=rope | whole)
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](sized)
    return frequencies.float(), float(factor)


class RotaryEmbedding(KernelLayer):
    """RoPE on the first `rotary_size` elements of each head, or on all `head_size` of them.

    It follows the `rope_parameters` of transformers' `config`. A pair is two adjacent elements if
    `interleaved`, and otherwise one from each half (NeoX). All layers should share one instance,
    since it holds a table of every position.
    """

    def __init__(
        self,
        rank: Rank,
        config: Any,
        head_size: int,
        rotary_size: int | None = None,
        interleaved: bool = False,
    ) -> None:
        super().__init__(rank, head_size)
        rotary_size = head_size if rotary_size is None else rotary_size
        if rotary_size % 2 or not 0 < rotary_size <= head_size:
            raise StartupError(
                f"RoPE cannot rotate {rotary_size} elements of a head of {head_size}. Give an even "
                "rotary_size, up to the head's."
            )
        self.frequencies, self.factor = _frequencies(config, rotary_size)
        self.interleaved = bool(interleaved)

    def create_module(self, path: str, config: VllmConfig) -> nn.Module:
        positions = torch.arange(max_seq_len(config), dtype=torch.float32)
        angles, module = torch.outer(positions, self.frequencies), nn.Module()
        cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1) * self.factor
        module.register_buffer("cos_sin", cos_sin.to(dtype_of(config)), persistent=False)
        return module

    def construct(
        self, positions: mindspore.Tensor, query: mindspore.Tensor, key: mindspore.Tensor
    ) -> tuple[mindspore.Tensor, mindspore.Tensor]:
        """Rotate `query` and `key`, each [num_tokens, heads, head_size], by their `positions`."""
        size = self.output_size
        inputs = self.checked(query, size, (3,)), self.checked(key, size, (3,))
        indices = self.checked_indices(positions)
        rotated = ops.rotary(*inputs, indices, self.module.cos_sin, self.interleaved)
        return to_mindspore(rotated[0]), to_mindspore(rotated[1])
