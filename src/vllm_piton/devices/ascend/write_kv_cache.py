"""Writes K and V to the paged KV cache on Ascend, quantizing them for an int8 KV cache."""

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import NZ, Chip
from vllm_piton.devices.ascend.gemm import to_int8
from vllm_piton.devices.ascend.kv_sizes import MLA_HEAD_SIZES
from vllm_piton.devices.ascend.per_step import PerStep


def scale_indices(slots: Tensor, num_kv_heads: int, block_size: int) -> Tensor:
    """Locate the scales of `slots` in a flat table [num_blocks, num_kv_heads, block_size].

    The result has an index for each head of the first slot, then for each of the second, and so on.
    """
    first = slots // block_size * (num_kv_heads * block_size) + slots % block_size
    heads = torch.arange(num_kv_heads, dtype=slots.dtype, device=slots.device) * block_size
    return (first[:, None] + heads).flatten()


def store_scales(scales: Tensor, indices: Tensor, new_scales: Tensor) -> None:
    """Scatter `new_scales` [num_tokens, num_kv_heads] to the `scale_indices` of a scale table."""
    torch_npu.npu_scatter_nd_update_(scales.view(-1, 1), indices[:, None], new_scales.view(-1, 1))


def valid_slots(slot_mapping: Tensor) -> Tensor:
    """Return int32 slots, with slot 0 for -1. That is in the null block, which no request owns."""
    return slot_mapping.int().clamp(min=0)


def has_split_rope(key_cache: Tensor, value_cache: Tensor) -> bool:
    """Whether this is an MLA KV cache in the layout of the vendor's `npu_kv_rmsnorm_rope_cache`.

    That keeps the even elements of each RoPE part first, and then the odd ones.
    """
    return (key_cache.shape[2:], value_cache.shape[2:]) == tuple((1, n) for n in MLA_HEAD_SIZES)


def split_pairs(x: Tensor) -> Tensor:
    """Reorder the last dimension to its even elements and then its odd ones."""
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


def join_pairs(x: Tensor) -> Tensor:
    """Undo `split_pairs`."""
    return x.unflatten(-1, (2, -1)).mT.flatten(-2)


def write_kv_cache(
    chip: Chip,
    per_step: PerStep,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    slot_mapping: Tensor,
) -> None:
    """Scatter `key` and `value` [num_tokens, num_kv_heads, head_size] to `slot_mapping`."""
    slots = per_step(valid_slots, slot_mapping)
    if token_scales is not None:
        tables = token_scales.permute(3, 0, 2, 1)
        indices = per_step(scale_indices, slots, *tables.shape[2:])
        (key, key_scales), (value, value_scales) = map(torch_npu.npu_dynamic_quant, (key, value))
        store_scales(tables[0], indices, key_scales)
        store_scales(tables[1], indices, value_scales)
    elif channel_scales is not None:
        key_scales, value_scales = channel_scales.split((key.shape[-1], value.shape[-1]), dim=-1)
        key, value = to_int8(key, *key_scales), to_int8(value, *value_scales)
    elif has_split_rope(key_cache, value_cache):
        value = split_pairs(value)
    arguments = key.contiguous(), value.contiguous(), key_cache, value_cache, slots
    if chip.cache_format == NZ:
        torch_npu._npu_reshape_and_cache(*arguments)
    else:
        torch_npu.npu_scatter_pa_kv_cache(*arguments, cache_mode="Norm")
