"""Paged caches for the tests of the kernels."""

import torch
from hypothesis import strategies as st

from vllm_piton.devices.cpu.kv_cache import view_blocks
from vllm_piton.kv_cache.spec import LayerKVCache

kv_scale_modes = st.sampled_from([None, None, "token", "channel"])


def blank_kv_cache(device, shape, blocks):
    """Full of NaN, as a block may be after another request. For the references if no device."""
    if device:
        pages = torch.full(
            (blocks, device.kv_cache.page_size_bytes(shape) + 64), 255, dtype=torch.uint8
        )
        cache = view_blocks(pages, shape)
    else:
        tokens = blocks, shape.block_size, shape.num_heads
        dtype, blank = (torch.int8, -1) if shape.scaled_by else (shape.dtype, torch.nan)
        cache = LayerKVCache(
            torch.full((*tokens, shape.head_size), blank, dtype=dtype),
            torch.full((*tokens, shape.head_size_v), blank, dtype=dtype),
            torch.full((*tokens, 2), torch.nan) if shape.scaled_by == "token" else None,
        )
    if shape.scaled_by != "channel":
        return cache
    # Small enough that some elements are clamped.
    sizes = 2, shape.num_heads, shape.head_size + shape.head_size_v
    scales, offsets = torch.rand(sizes, generator=torch.Generator())
    return cache._replace(
        channel_scales=torch.stack((0.02 + scales / 50, (offsets * 60 - 30).round()))
    )


def random_block_table(generator, lengths, block_size):
    """A block table in random order, and the slot of every token."""
    blocks = -(-max(lengths) // block_size)
    table = torch.randperm(len(lengths) * blocks, generator=generator).view(-1, blocks)
    positions = (torch.arange(length) for length in lengths)
    slots = [
        row[own // block_size] * block_size + own % block_size
        for row, own in zip(table, positions, strict=True)
    ]
    return table.int(), torch.cat(slots)
