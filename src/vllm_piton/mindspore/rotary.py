"""RoPE in MindSpore, with the frequencies that transformers derives from a model's config."""

from collections.abc import Callable
from copy import copy
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, ops
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_piton.errors import StartupError

# Applies RoPE to [num_tokens, num_heads, rotary_dim], for the positions of one step.
ApplyRope = Callable[[Tensor], Tensor]
# With any other `rope_type`, the frequencies depend on a request's length.
_SCALINGS = "linear", "llama3", "yarn"


def _frequencies(config: Any, rotary_dim: int) -> tuple[np.ndarray, float]:
    """Return the inverse frequencies [rotary_dim / 2], and the factor on cos and sin."""
    rope = config.rope_parameters
    if (kind := rope.get("rope_type", "default")) == "default":
        return 1 / rope["rope_theta"] ** (np.arange(0, rotary_dim, 2) / rotary_dim), 1.0
    if kind not in _SCALINGS:
        raise StartupError(
            f"Piton's MindSpore models scale RoPE by {', '.join(_SCALINGS)}, and not by "
            f"{kind}. Leave out --model-impl."
        )
    # A checkpoint's own config class may lack `head_dim`.
    with_head_dim = copy(config)
    vars(with_head_dim)["head_dim"] = rotary_dim
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](with_head_dim)
    return frequencies.numpy(), float(factor)


class Rotary:
    """RoPE that pairs adjacent elements if `interleaved`, and otherwise two halves (NeoX)."""

    def __init__(self, config: Any, rotary_dim: int, interleaved: bool = False) -> None:
        frequencies, self._factor = _frequencies(config, rotary_dim)
        columns = np.arange(rotary_dim)
        first, second = columns.reshape(-1, 2).T if interleaved else columns.reshape(2, -1)
        partners, signed = np.empty_like(columns), np.empty(rotary_dim, np.float32)
        partners[first], partners[second] = second, first
        signed[first], signed[second] = -frequencies, frequencies
        self._partners, self._frequencies = Tensor(partners), Tensor(signed)

    def __call__(self, positions: Tensor) -> ApplyRope:
        """Compute cos and sin for `positions` [num_tokens], and return a function to apply them."""
        angles = positions.astype(mindspore.float32).reshape(-1, 1, 1) * self._frequencies
        cos, sin = ops.cos(angles) * self._factor, ops.sin(angles) * self._factor
        return lambda x: (x * cos + ops.gather(x, self._partners, 2) * sin).astype(x.dtype)
