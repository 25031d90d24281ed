"""Operators on a weight [out_features, in_features], as `Device.weights.pack` returned it.

The references read it unpacked, as a list of that one matrix or as `QuantizedMatrix.as_tensors`.
"""

import torch
from torch import Tensor

from vllm_piton.ops.activation import gated_activation
from vllm_piton.ops.operator import like_first, operator
from vllm_piton.quant.matrix import QuantizedMatrix

# A gate and what it scales are multiplied in tiles of this many columns.
GATE_MULTIPLE = 32
LORA_RANK_MULTIPLE = 8


def reference_gemm(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, index: int | None = None
) -> Tensor:
    """In float32, with the weight's one matrix, or with one of a stack."""
    matrix = weight[0] if len(weight) == 1 else QuantizedMatrix.from_tensors(weight)
    if index is not None:
        matrix, bias = matrix[index], None if bias is None else bias[index]
    x = x.float()
    result = x @ matrix.float().T if isinstance(matrix, Tensor) else matrix.reference_gemm(x)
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
    return reference_gemm(x, weight, bias).to(dtype)


def _gated_linear_shape(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, kind: str
) -> Tensor:
    return x.new_empty((x.shape[0], out_features // 2))


@operator(_gated_linear_shape)
def gated_linear(
    x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, kind: str
) -> Tensor:
    """`linear`, then `gated_activation`."""
    return gated_activation.reference(reference_gemm(x, weight, bias).to(x.dtype), kind)


@operator(lambda x, weight, out_features: x.new_empty((*x.shape[:2], out_features)))
def linear_by_head(x: Tensor, weight: list[Tensor], out_features: int) -> Tensor:
    """Each head of x [rows, heads, in_features] by its own matrix of a float stack."""
    return torch.einsum("rhk,hnk->rhn", x.float(), weight[0].float()).to(x.dtype)


@operator(like_first)
def apply_lora(
    base: Tensor,
    x: Tensor,
    down: Tensor,
    up: Tensor,
    ranks: Tensor,
    bounds: Tensor,
    adapters: Tensor,
) -> Tensor:
    """LoRA: base + x down^T up, with each row's adapter. The adapter -1 adds nothing.

    `up` is [adapters, most, columns], with `most` a multiple of RANK_MULTIPLE. Its columns come in
    parts, between the `bounds` on the host, and each has its own `most` rows of `down` [adapters,
    parts * most, in_features]. Beyond an adapter's rank, both hold zeros.
    """
    total = base.to(torch.float32, copy=True)
    for adapter in range(len(up)):
        rows = adapters == adapter
        narrow = (x[rows].float() @ down[adapter].float().T).split(up.shape[1], dim=1)
        parts = up[adapter].float().split(bounds.diff().tolist(), dim=1)
        total[rows] += torch.cat([a @ b for a, b in zip(narrow, parts, strict=True)], dim=1)
    return total.to(base.dtype)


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
