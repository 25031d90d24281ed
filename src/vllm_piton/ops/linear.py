"""GEMM operators: linear layers, LoRA, and embedding lookup in a packed weight.

A weight [out_features, in_features] is a `PackedWeight` from `Device.weights.pack`. The references
read one from `unpacked_weight`.
"""

import torch
from torch import Tensor

from vllm_piton.ops.activation import gated_activation
from vllm_piton.ops.operator import like_first, operator
from vllm_piton.ops.weight import PackedWeight, matrix_of

# In a fused gated GEMM, the gate and up projections each have a multiple of this many outputs.
GATE_MULTIPLE = 32
LORA_RANK_MULTIPLE = 8


def reference_gemm(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, index: int | None = None
) -> Tensor:
    """Return x [M, K] @ weight.T + bias as float32 [M, N]. `index` picks a matrix of a stack."""
    matrix = matrix_of(weight)
    if index is not None:
        matrix, bias = matrix[index], None if bias is None else bias[index]
    x = x.float()
    result = x @ matrix.float().T if isinstance(matrix, Tensor) else matrix.reference_gemm(x)
    return result if bias is None else result + bias.float()


def _linear_shape(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, out_features: int, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((x.shape[0], out_features), dtype=dtype)


@operator(_linear_shape)
def linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, out_features: int, dtype: torch.dtype
) -> Tensor:
    """Return x [num_tokens, in_features] @ weight.T + bias, summed in float32 and rounded once."""
    return reference_gemm(x, weight, bias).to(dtype)


def _gated_linear_shape(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, out_features: int, act_fn: str
) -> Tensor:
    return x.new_empty((x.shape[0], out_features // 2))


@operator(_gated_linear_shape)
def gated_linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, out_features: int, act_fn: str
) -> Tensor:
    """Fuse `linear` with `gated_activation`, and return [num_tokens, out_features // 2]."""
    return gated_activation.reference(reference_gemm(x, weight, bias).to(x.dtype), act_fn)


@operator(lambda x, weight, out_features: x.new_empty((*x.shape[:2], out_features)))
def linear_by_head(x: Tensor, weight: PackedWeight, out_features: int) -> Tensor:
    """Multiply each head of x [num_tokens, num_heads, in_features] by its own float matrix."""
    return torch.einsum("rhk,hnk->rhn", x.float(), weight.data.float()).to(x.dtype)


@operator(like_first)
def apply_lora(
    base: Tensor,
    x: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    lora_ranks: Tensor,
    slice_bounds: Tensor,
    lora_indices: Tensor,
) -> Tensor:
    """Return base + x A^T B, with the LoRA adapter that `lora_indices` gives each token.

    `base` is [num_tokens, out_features], x [num_tokens, in_features], and `lora_indices`
    [num_tokens].

    The index -1 adds nothing. `lora_b` is [num_adapters, max_rank, out_features], where max_rank is
    a multiple of LORA_RANK_MULTIPLE. Its columns are cut into slices at `slice_bounds`, which is on
    the host. Each slice has its own max_rank rows of `lora_a` [num_adapters, num_slices * max_rank,
    in_features]. Beyond an adapter's rank, both hold zeros.
    """
    total = base.to(torch.float32, copy=True)
    for adapter in range(len(lora_b)):
        tokens = lora_indices == adapter
        shrunk = (x[tokens].float() @ lora_a[adapter].float().T).split(lora_b.shape[1], dim=1)
        slices = lora_b[adapter].float().split(slice_bounds.diff().tolist(), dim=1)
        total[tokens] += torch.cat([a @ b for a, b in zip(shrunk, slices, strict=True)], dim=1)
    return total.to(base.dtype)


def _embedding_shape(
    ids: Tensor,
    weight: PackedWeight,
    vocab_size: int,
    hidden_size: int,
    dtype: torch.dtype,
    *_: object,
) -> Tensor:
    return ids.new_empty((ids.shape[0], hidden_size), dtype=dtype)


@operator(_embedding_shape)
def embedding(
    ids: Tensor,
    weight: PackedWeight,
    vocab_size: int,
    hidden_size: int,
    dtype: torch.dtype,
    vocab_start: int | None,
) -> Tensor:
    """Look up `ids` [num_tokens] in the weight [vocab_size, hidden_size].

    A TP shard of the vocabulary starts at the id `vocab_start`, and gives zeros for ids outside it.
    """
    matrix = matrix_of(weight)
    table = matrix if isinstance(matrix, Tensor) else matrix.dequantized()
    if vocab_start is None:
        return table[ids].to(dtype)
    local_ids = (ids - vocab_start).clamp(0, vocab_size - 1)
    return table[local_ids].where((local_ids == ids - vocab_start)[:, None], 0).to(dtype)
