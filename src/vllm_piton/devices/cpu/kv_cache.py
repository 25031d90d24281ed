"""The CPU's KV cache layouts, as PitonLayout in csrc/piton.h describes them."""

import math
from collections.abc import Callable, Mapping

import torch

from vllm_piton.devices.cpu._native import PANEL
from vllm_piton.devices.cpu.weights import padded
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.raw_blocks import KVCachePool
from vllm_piton.kv_cache.spec import (
    CacheShape,
    KVBlockShape,
    LayerKVCache,
    LayerRegion,
    SSMStateShape,
)

_CACHE_LINE = 64


def _parts(shape: CacheShape) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """Return the dtype and the shape of each tensor in one block."""
    if isinstance(shape, SSMStateShape):
        states = zip((shape.dtype, shape.conv_dtype), shape.state_bytes, strict=True)
        return [(dtype, (size // dtype.itemsize,)) for dtype, size in states]
    num_heads, block_size = shape.num_heads, shape.block_size
    head_sizes = padded(shape.head_size), padded(shape.head_size_v)
    if not (shape.is_mla or shape.scaled_by or shape.is_dsa):
        return [
            (shape.dtype, (num_heads, block_size // PANEL, head_size, PANEL))
            for head_size in head_sizes
        ]
    dtype = shape.stored_dtype
    scales = [(torch.float32, (num_heads, block_size, 2))] if shape.scaled_by == "token" else []
    return [*((dtype, (num_heads, block_size, head_size)) for head_size in head_sizes), *scales]


def _part_bytes(shape: CacheShape) -> list[int]:
    """Return each part's bytes, rounded up to CPU cache lines so that all parts are aligned."""
    sizes = (math.prod(sizes) * dtype.itemsize for dtype, sizes in _parts(shape))
    return [size + -size % _CACHE_LINE for size in sizes]


def page_bytes(shape: CacheShape) -> int:
    """Return the bytes of one block of one layer. Raise StartupError for a bad block size."""
    if not isinstance(shape, SSMStateShape) and not shape.is_dsa and shape.block_size % PANEL:
        raise StartupError(
            f"--block-size is {shape.block_size}, but this device needs a multiple of {PANEL}. "
            "Change it, or leave it out."
        )
    return sum(_part_bytes(shape))


def view_blocks(memory: torch.Tensor, shape: CacheShape) -> LayerKVCache:
    """View uint8 `memory` [num_blocks, at least `page_bytes`] as one layer's KV cache."""
    parts = memory[:, : page_bytes(shape)].split(_part_bytes(shape), dim=1)
    return LayerKVCache(
        *(
            part.view(dtype)[:, : math.prod(sizes)].view(len(part), *sizes)
            for part, (dtype, sizes) in zip(parts, _parts(shape), strict=True)
        )
    )


class CpuKVCache:
    """The CPU's `DeviceKVCache`: all layers' blocks in one buffer from `allocate_bytes`."""

    max_layer_bytes: int | None = None
    ssm_state_dtype: torch.dtype | None = torch.float32
    separate_ssm_memory = False

    def __init__(self, allocate_bytes: Callable[[int], torch.Tensor]) -> None:
        self._allocate_bytes = allocate_bytes

    def page_size_bytes(self, shape: CacheShape) -> int:
        return page_bytes(shape)

    def block_alignment(self, shape: CacheShape) -> int:
        return 1

    def kernel_block_size(self, shape: KVBlockShape) -> int:
        return shape.block_size

    def fits_ssm_state(self, block: KVBlockShape, state: SSMStateShape) -> bool:
        return page_bytes(state) <= page_bytes(block)

    def allocate(
        self, size: int, num_blocks: int, regions: Mapping[str, LayerRegion]
    ) -> KVCachePool:
        memory, layers = self._allocate_bytes(size), {}
        for name, (offset, stride, shape) in regions.items():
            blocks = memory[offset:].as_strided((num_blocks, page_bytes(shape)), (stride, 1))
            layers[name] = view_blocks(blocks, shape)
        return KVCachePool([memory], layers, num_blocks)
