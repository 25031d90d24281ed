"""RMSNorm and LayerNorm over the last dimension of x [num_tokens, (num_heads,) width].

They are computed in float32 and rounded once. Weights and biases may have any float dtype.
"""

import torch
from torch import Tensor

from vllm_piton.ops.operator import like_first, operator


@operator(like_first)
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """Return the RMSNorm of x, times `weight` if there is one."""
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (normed if weight is None else normed * weight).to(x.dtype)


@operator(lambda x, *_: (like_first(x), like_first(x)))
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm of x + residual, and that sum."""
    total = x + residual
    return rms_norm.reference(total, weight, epsilon), total


@operator(like_first)
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """Return the LayerNorm of x, with `weight` and `bias` if there are any."""
    wide = x.float()
    normed = rms_norm.reference(wide - wide.mean(-1, keepdim=True), weight, epsilon)
    return (normed if bias is None else normed + bias).to(x.dtype)
