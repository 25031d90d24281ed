"""Rotary positions, with the frequencies that transformers derives from a configuration."""

from collections.abc import Callable
from copy import copy
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, ops
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_piton.errors import StartupError

# Turns [rows, heads, width] by the rows' positions.
Turn = Callable[[Tensor], Tensor]
# The frequencies of the others depend on a request's length.
_SCALINGS = "linear", "llama3", "yarn"


def _frequencies(config: Any, width: int) -> tuple[np.ndarray, float]:
    """Also the factor on cosines and sines."""
    rope = config.rope_parameters
    if (kind := rope.get("rope_type", "default")) == "default":
        return 1 / rope["rope_theta"] ** (np.arange(0, width, 2) / width), 1.0
    if kind not in _SCALINGS:
        raise StartupError(
            f"Piton's MindSpore models scale positions by {', '.join(_SCALINGS)}, and not by "
            f"{kind}. Leave out --model-impl."
        )
    # A checkpoint's own class of configuration may not state it.
    own = copy(config)
    vars(own)["head_dim"] = width
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](own)
    return frequencies.numpy(), float(factor)


class Rotary:
    def __init__(self, config: Any, width: int, interleaved: bool = False) -> None:
        frequencies, self._factor = _frequencies(config, width)
        columns = np.arange(width)
        first, second = columns.reshape(-1, 2).T if interleaved else columns.reshape(2, -1)
        partners, signed = np.empty_like(columns), np.empty(width, np.float32)
        partners[first], partners[second] = second, first
        signed[first], signed[second] = -frequencies, frequencies
        self._partners, self._frequencies = Tensor(partners), Tensor(signed)

    def __call__(self, positions: Tensor) -> Turn:
        angles = positions.astype(mindspore.float32).reshape(-1, 1, 1) * self._frequencies
        cos, sin = ops.cos(angles) * self._factor, ops.sin(angles) * self._factor
        return lambda x: (x * cos + ops.gather(x, self._partners, 2) * sin).astype(x.dtype)
