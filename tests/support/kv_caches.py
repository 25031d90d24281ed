"""Paged KV caches and block tables for the tests of the CPU kernels."""

import torch
from hypothesis import strategies as st

from vllm_piton.devices.cpu.kv_cache import view_blocks
from vllm_piton.kv_cache.spec import LayerKVCache

# The fields of a `KVBlockShape` that say how it is quantized.
kv_quantizations = st.sampled_from(
    [
        {},
        {},
        {"scaled_by": "token"},
        {"scaled_by": "channel"},
        {"scaled_by": "token", "is_fp8": True},
    ]
)


def blank_kv_cache(device, shape, num_blocks):
    """Return a KV cache full of NaN, as stale blocks may be. No `device` means the references'."""
    if device:
        memory = torch.full(
            (num_blocks, device.kv_cache.page_size_bytes(shape) + 64), 255, dtype=torch.uint8
        )
        kv_cache = view_blocks(memory, shape)
    else:
        tokens = num_blocks, shape.block_size, shape.num_heads
        dtype, blank = shape.stored_dtype, 127 if shape.scaled_by else torch.nan
        kv_cache = LayerKVCache(
            torch.full((*tokens, shape.head_size), blank, dtype=dtype),
            torch.full((*tokens, shape.head_size_v), blank, dtype=dtype),
            torch.full((*tokens, 2), torch.nan) if shape.scaled_by == "token" else None,
        )
    if shape.scaled_by != "channel":
        return kv_cache
    # Small enough that some elements are clamped.
    sizes = 2, shape.num_heads, shape.head_size + shape.head_size_v
    scales, offsets = torch.rand(sizes, generator=torch.Generator())
    return kv_cache._replace(
        channel_scales=torch.stack((0.02 + scales / 50, (offsets * 60 - 30).round()))
    )


def random_block_table(generator, seq_lens, block_size):
    """Return a block table with shuffled blocks, and the slot mapping of all tokens."""
    num_blocks = -(-max(seq_lens) // block_size)
    block_table = torch.randperm(len(seq_lens) * num_blocks, generator=generator).view(
        -1, num_blocks
    )
    all_positions = (torch.arange(seq_len) for seq_len in seq_lens)
    slots = [
        row[positions // block_size] * block_size + positions % block_size
        for row, positions in zip(block_table, all_positions, strict=True)
    ]
    return block_table.int(), torch.cat(slots)
