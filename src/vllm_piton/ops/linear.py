"""Operators on a weight [out_features, in_features], as `Device.pack_weight` returned it.

The references read it unpacked, as a list of that one matrix or as `QuantizedMatrix.as_tensors`.
"""

import torch
from torch import Tensor

from vllm_piton.ops.activation import gated_activation
from vllm_piton.ops.operator import operator
from vllm_piton.quant.matrix import QuantizedMatrix

# A gate and what it scales are multiplied in tiles of this many columns.
GATE_MULTIPLE = 32


def product(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, index: int | None = None
) -> Tensor:
    """In float32, with the weight's one matrix, or with one of a stack."""
    matrix = weight[0] if len(weight) == 1 else QuantizedMatrix.from_tensors(weight)
    if index is not None:
        matrix, bias = matrix[index], None if bias is None else bias[index]
    if isinstance(matrix, Tensor):
        result = x.float() @ matrix.float().T
    else:
        result = matrix.rounded(x.float()) @ matrix.dequantized().T
    return result if bias is None else result + bias.float()


def _linear_shape(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((x.shape[0], out_features), dtype=dtype)


@operator(_linear_shape)
def linear(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, dtype: torch.dtype
) -> Tensor:
    """Multiplies x [rows, in_features] in float32, and rounds once to `dtype`."""
    return product(x, weight, bias).to(dtype)


def _gated_linear_shape(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, kind: str
) -> Tensor:
    return x.new_empty((x.shape[0], out_features // 2))


@operator(_gated_linear_shape)
def gated_linear(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, kind: str
) -> Tensor:
    """`linear`, then `gated_activation`."""
    return gated_activation.reference(product(x, weight, bias).to(x.dtype), kind)


def _embedding_shape(
    ids: Tensor, weight: list[Tensor], count: int, in_features: int, dtype: torch.dtype, *_: object
) -> Tensor:
    return ids.new_empty((ids.shape[0], in_features), dtype=dtype)


@operator(_embedding_shape)
def embedding(
    ids: Tensor,
    weight: list[Tensor],
    out_features: int,
    in_features: int,
    dtype: torch.dtype,
    first: int | None,
) -> Tensor:
    """The weight's rows `ids`. A part of a table starts at `first`, and has zeros for other ids."""
    matrix = weight[0] if len(weight) == 1 else QuantizedMatrix.from_tensors(weight).dequantized()
    if first is None:
        return matrix[ids].to(dtype)
    own = (ids - first).clamp(0, out_features - 1)
    return matrix[own].where((own == ids - first)[:, None], 0).to(dtype)
