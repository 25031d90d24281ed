"""The cache as the vendor's operators take it: a layer's keys in one piece, and its values in one.

In ND that is the layout of the references. In NZ it is [blocks, heads * width / 16, tokens, 16].
"""

import math
from collections.abc import Mapping

import torch
import torch_npu
from torch import Tensor

from vllm_piton.cache.pages import LayerCache, PageShape, Region
from vllm_piton.cache.pool import CachePool
from vllm_piton.devices.ascend.chips import NZ, TILE, Chip
from vllm_piton.errors import StartupError

_OTHER_MODEL = "Choose another model"


def _require_page(chip: Chip, shape: PageShape) -> None:
    if shape.dtype not in chip.dtypes:
        names = [str(dtype).removeprefix("torch.") for dtype in (shape.dtype, *chip.dtypes)]
        raise chip.cannot(f"a model in {names[0]}", f"Set --dtype to {' or '.join(names[1:])}")
    if shape.latent and not chip.has_fused_attention:
        raise chip.cannot("latent attention, which DeepSeek models have", _OTHER_MODEL)
    if shape.scaled_by and (shape.latent or not chip.has_fused_attention):
        own = str(shape.dtype).removeprefix("torch.")
        what = "latent attention" if shape.latent else "attention"
        raise chip.cannot(f"{what} on an int8 cache", f"Set --kv-cache-dtype to {own}")
    widths = {shape.key_width, shape.value_width}
    sizes = [size for size in chip.block_sizes if size * max(widths) <= chip.largest_head_block]
    if not sizes or (chip.cache_format == NZ and (len(widths) > 1 or shape.key_width % TILE)):
        raise chip.cannot(f"heads of width {' and '.join(map(str, widths))}", _OTHER_MODEL)
    if shape.block_size not in sizes:
        raise chip.cannot(
            f"this model in blocks of {shape.block_size} tokens",
            f"Set --block-size to {' or '.join(map(str, sizes))}",
        )


def _sizes(shape: PageShape) -> list[int]:
    """The bytes of a page's keys, of its values, and of any scales."""
    entries, width = shape.block_size * shape.heads, 1 if shape.scaled_by else shape.dtype.itemsize
    scales = [2 * entries * 4] if shape.scaled_by == "token" else []
    return [entries * shape.key_width * width, entries * shape.value_width * width, *scales]


def page_bytes(chip: Chip, shape: PageShape) -> int:
    _require_page(chip, shape)
    return sum(_sizes(shape))


def _in_slabs(memory: Tensor, blocks: int, shape: PageShape) -> LayerCache:
    sizes = [blocks * size for size in _sizes(shape)]
    keys, values, *scales = memory[: sum(sizes)].split(sizes)
    dtype = torch.int8 if shape.scaled_by else shape.dtype
    entries = blocks, shape.block_size, shape.heads
    return LayerCache(
        keys.view(dtype).view(*entries, -1),
        values.view(dtype).view(*entries, -1),
        # Attention takes those of the keys, and those of the values, as [blocks, heads, tokens].
        *(
            each.view(torch.float32).view(2, blocks, shape.heads, -1).permute(1, 3, 2, 0)
            for each in scales
        ),
    )


def _in_tiles(blocks: int, shape: PageShape, device: torch.device) -> LayerCache:
    """A format belongs to a whole allocation, so these cannot be views of one."""
    size = blocks, shape.heads * shape.key_width // TILE, shape.block_size, TILE
    keys, values = (
        torch_npu.empty_with_format(size, dtype=shape.dtype, device=device, acl_format=NZ).zero_()
        for _ in range(2)
    )
    return LayerCache(keys, values)


def _require_alike_where_shared(regions: Mapping[str, Region], blocks: int) -> None:
    """Otherwise one group's block would lie across other blocks of the other group."""
    spans = sorted({(r.offset, r.block_stride, *_sizes(r.shape)) for r in regions.values()})
    starts = [*(offset for offset, *_ in spans[1:]), math.inf]
    for (offset, stride, *_), following in zip(spans, starts, strict=True):
        if offset + blocks * stride > following:
            raise StartupError(
                "On Ascend, layers whose pages differ cannot share the cache. Pass "
                "--disable-hybrid-kv-cache-manager."
            )


def allocate_cache(
    chip: Chip, device: torch.device, size: int, blocks: int, regions: Mapping[str, Region]
) -> CachePool:
    _require_alike_where_shared(regions, blocks)
    if chip.cache_format == NZ:
        tiled = {each: _in_tiles(blocks, each.shape, device) for each in set(regions.values())}
        allocations = [view for cache in tiled.values() for view in cache.views]
        return CachePool(allocations, {name: tiled[each] for name, each in regions.items()})
    memory = torch.zeros(size, dtype=torch.uint8, device=device)
    layers = {name: _in_slabs(memory[r.offset :], blocks, r.shape) for name, r in regions.items()}
    return CachePool([memory], layers)
