"""Writes K and V to the paged KV cache on Ascend, quantizing them for an int8 KV cache."""

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import NZ, Chip
from vllm_piton.devices.ascend.gemm import to_int8


def store_scales(scales: Tensor, slot_mapping: Tensor, new_scales: Tensor) -> None:
    """Scatter `new_scales` [num_tokens, num_kv_heads] into the per-token scale table.

    `scales` is [num_blocks, num_kv_heads, block_size].
    """
    _, num_kv_heads, block_size = scales.shape
    first = slot_mapping // block_size * (num_kv_heads * block_size) + slot_mapping % block_size
    indices = first[:, None] + torch.arange(
        0, num_kv_heads * block_size, block_size, device=new_scales.device
    )
    torch_npu.npu_scatter_nd_update_(
        scales.view(-1, 1), indices.view(-1, 1), new_scales.view(-1, 1)
    )


def _quantize_per_token(x: Tensor, scales: Tensor, slot_mapping: Tensor) -> Tensor:
    """Return `x` in int8, and store its per-token scales."""
    quantized, new_scales = torch_npu.npu_dynamic_quant(x)
    store_scales(scales, slot_mapping, new_scales)
    return quantized


def write_kv_cache(
    chip: Chip,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    slot_mapping: Tensor,
) -> None:
    """Scatter `key` and `value` [num_tokens, num_kv_heads, head_size] to `slot_mapping`."""
    # The operators reject negative slots. Slot 0 is in the null block, which no request owns.
    slot_mapping = slot_mapping.clamp(min=0)
    if token_scales is not None:
        key_scales, value_scales = token_scales.permute(3, 0, 2, 1)
        key = _quantize_per_token(key, key_scales, slot_mapping)
        value = _quantize_per_token(value, value_scales, slot_mapping)
    elif channel_scales is not None:
        key_scales, value_scales = channel_scales.split((key.shape[-1], value.shape[-1]), dim=-1)
        key, value = to_int8(key, *key_scales), to_int8(value, *value_scales)

    arguments = key.contiguous(), value.contiguous(), key_cache, value_cache, slot_mapping.int()
    if chip.cache_format == NZ:
        torch_npu._npu_reshape_and_cache(*arguments)
    else:
        torch_npu.npu_scatter_pa_kv_cache(*arguments, cache_mode="Norm")
