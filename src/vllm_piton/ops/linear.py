"""Operators on a weight [out_features, in_features], as `Device.pack_weight` returned it.

The references read it unpacked, as a list of that one matrix.
"""

import torch
from torch import Tensor

from vllm_piton.ops.activation import gated_activation
from vllm_piton.ops.operator import operator


def _linear_shape(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((x.shape[0], out_features), dtype=dtype)


@operator(_linear_shape)
def linear(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, dtype: torch.dtype
) -> Tensor:
    """Multiplies x [rows, in_features] in float32, and rounds once to `dtype`."""
    product = x.float() @ weight[0].float().T
    return (product if bias is None else product + bias.float()).to(dtype)


def _gated_linear_shape(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, kind: str
) -> Tensor:
    return x.new_empty((x.shape[0], out_features // 2))


@operator(_gated_linear_shape)
def gated_linear(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, kind: str
) -> Tensor:
    """`linear`, then `gated_activation`."""
    product = linear.reference(x, weight, bias, out_features, x.dtype)
    return gated_activation.reference(product, kind)


def _embedding_shape(
    ids: Tensor, weight: list[Tensor], out_features: int, in_features: int, dtype: torch.dtype
) -> Tensor:
    return ids.new_empty((ids.shape[0], in_features), dtype=dtype)


@operator(_embedding_shape)
def embedding(
    ids: Tensor, weight: list[Tensor], out_features: int, in_features: int, dtype: torch.dtype
) -> Tensor:
    """The weight's rows `ids`, for an embedding that is tied to the head."""
    return weight[0][ids]
