"""Writes keys and values into the cache."""

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import NZ, Chip
from vllm_piton.devices.ascend.gemm import to_int8


def store_scales(scales: Tensor, slots: Tensor, own: Tensor) -> None:
    """Puts `own` [rows, heads] into `scales` [blocks, heads, tokens]."""
    _, heads, tokens = scales.shape
    first = slots // tokens * (heads * tokens) + slots % tokens
    places = first[:, None] + torch.arange(0, heads * tokens, tokens, device=own.device)
    torch_npu.npu_scatter_nd_update_(scales.view(-1, 1), places.view(-1, 1), own.view(-1, 1))


def _quantize_per_token(x: Tensor, scales: Tensor, slots: Tensor) -> Tensor:
    """Returns the codes, and stores their scales."""
    codes, own = torch_npu.npu_dynamic_quant(x)
    store_scales(scales, slots, own)
    return codes


def write_kv_cache(
    chip: Chip,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    token_scales: Tensor | None,
    channel_scales: Tensor | None,
    slots: Tensor,
) -> None:
    # The operators take no negative slot. Slot 0 is in the null block, which no request owns.
    slots = slots.clamp(min=0)
    if token_scales is not None:
        key_scales, value_scales = token_scales.permute(3, 0, 2, 1)
        key, value = (
            _quantize_per_token(key, key_scales, slots),
            _quantize_per_token(value, value_scales, slots),
        )
    elif channel_scales is not None:
        key_scales, value_scales = channel_scales.split((key.shape[-1], value.shape[-1]), dim=-1)
        key, value = to_int8(key, *key_scales), to_int8(value, *value_scales)

    arguments = key.contiguous(), value.contiguous(), key_cache, value_cache, slots.int()
    if chip.cache_format == NZ:
        torch_npu._npu_reshape_and_cache(*arguments)
    else:
        torch_npu.npu_scatter_pa_kv_cache(*arguments, cache_mode="Norm")
