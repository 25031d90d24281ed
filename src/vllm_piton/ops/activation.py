"""Activation functions on x [num_tokens, hidden_size], computed in float32 and rounded once."""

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
        "relu": torch.relu,
        "relu2": lambda x: x.relu().square(),
    }
)


@operator(like_first)
def activation(x: Tensor, act_fn: str) -> Tensor:
    """Apply the activation function named `act_fn`, a key of ACTIVATIONS, to each element of x."""
    return ACTIVATIONS[act_fn](x.float()).to(x.dtype)


@operator(lambda x, act_fn: x.new_empty((x.shape[0], x.shape[1] // 2)))
def gated_activation(x: Tensor, act_fn: str) -> Tensor:
    """Return act_fn(gate) * up, as in SwiGLU. x [num_tokens, 2 * size] is gate, then up."""
    gate, up = x.float().chunk(2, dim=-1)
    return (ACTIVATIONS[act_fn](gate) * up).to(x.dtype)
