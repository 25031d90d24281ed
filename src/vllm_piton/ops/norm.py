"""Norms over the last dimension of x [rows, width] or [rows, heads, width].

They are computed in float32 and rounded once. Weights and biases may have any float type.
"""

import torch
from torch import Tensor

from vllm_piton.ops.operator import like_first, operator


@operator(like_first)
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (normed if weight is None else normed * weight).to(x.dtype)


@operator(lambda x, *_: (like_first(x), like_first(x)))
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Returns the norm of x + residual, and that sum."""
    total = x + residual
    return rms_norm.reference(total, weight, epsilon), total


@operator(like_first)
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    wide = x.float()
    normed = rms_norm.reference(wide - wide.mean(-1, keepdim=True), weight, epsilon)
    return (normed if bias is None else normed + bias).to(x.dtype)
