"""The layouts of a page, as PitonLayout in csrc/piton.h describes them."""

import math
from collections.abc import Callable, Mapping

import torch

from vllm_piton.devices.cpu._native import PANEL
from vllm_piton.devices.cpu.weights import padded
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.raw_blocks import CachePool
from vllm_piton.kv_cache.spec import LayerCache, PageShape, Region, Shape, StateShape

_CACHE_LINE = 64


def _parts(shape: Shape) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    if isinstance(shape, StateShape):
        kinds = zip((shape.dtype, shape.rows_dtype), shape.sizes, strict=True)
        return [(dtype, (size // dtype.itemsize,)) for dtype, size in kinds]
    heads, tokens = shape.heads, shape.block_size
    widths = padded(shape.key_width), padded(shape.value_width)
    if not (shape.latent or shape.scaled_by or shape.picked):
        return [(shape.dtype, (heads, tokens // PANEL, width, PANEL)) for width in widths]
    dtype = torch.int8 if shape.scaled_by else shape.dtype
    scales = [(torch.float32, (heads, tokens, 2))] if shape.scaled_by == "token" else []
    return [*((dtype, (heads, tokens, width)) for width in widths), *scales]


def _sizes(shape: Shape) -> list[int]:
    """In whole cache lines, so that all parts are aligned."""
    sizes = (math.prod(sizes) * dtype.itemsize for dtype, sizes in _parts(shape))
    return [size + -size % _CACHE_LINE for size in sizes]


def page_bytes(shape: Shape) -> int:
    if not isinstance(shape, StateShape) and not shape.picked and shape.block_size % PANEL:
        raise StartupError(
            f"--block-size is {shape.block_size}, but this device needs a multiple of {PANEL}. "
            "Change it, or leave it out."
        )
    return sum(_sizes(shape))


def view_pages(memory: torch.Tensor, shape: Shape) -> LayerCache:
    parts = memory[:, : page_bytes(shape)].split(_sizes(shape), dim=1)
    return LayerCache(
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

    def page_size_bytes(self, shape: Shape) -> int:
        return page_bytes(shape)

    def block_alignment(self, shape: Shape) -> int:
        return 1

    def kernel_block_size(self, shape: PageShape) -> int:
        return shape.block_size

    def fits_ssm_state(self, block: PageShape, state: StateShape) -> bool:
        return page_bytes(state) <= page_bytes(block)

    def allocate(self, size: int, num_blocks: int, regions: Mapping[str, Region]) -> CachePool:
        memory, layers = self._allocate_bytes(size), {}
        for name, (offset, stride, shape) in regions.items():
            blocks = memory[offset:].as_strided((num_blocks, page_bytes(shape)), (stride, 1))
            layers[name] = view_pages(blocks, shape)
        return CachePool([memory], layers, num_blocks)
