"""Activations of x [rows, width], computed in float32 and rounded once."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.ops.operator import like_first, operator

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = MappingProxyType(
    {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
        "tanh": torch.tanh,
        "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
        "sigmoid": torch.sigmoid,
        "softplus": functional.softplus,
    }
)


@operator(like_first)
def activation(x: Tensor, kind: str) -> Tensor:
    return ACTIVATIONS[kind](x.float()).to(x.dtype)


@operator(lambda x, kind: x.new_empty((x.shape[0], x.shape[1] // 2)))
def gated_activation(x: Tensor, kind: str) -> Tensor:
    """The activation of each row's first half, times its second half."""
    gate, up = x.float().chunk(2, dim=-1)
    return (ACTIVATIONS[kind](gate) * up).to(x.dtype)
