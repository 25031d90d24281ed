"""The cache as the vendor's operators take it: a layer's keys in one piece, and its values in one.

In ND that is the layout of the references. In NZ it is [blocks, heads * width / 16, tokens, 16].
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import NZ, TILE, Chip
from vllm_piton.devices.ascend.dsa_cache import parts_of
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.raw_blocks import CachePool
from vllm_piton.kv_cache.spec import LayerCache, PageShape, Region, Shape, StateShape

_OTHER_MODEL = "Choose another model"
_ALIGNMENT = 32


def _require_page(chip: Chip, shape: PageShape) -> None:
    if shape.dtype not in chip.dtypes:
        names = [str(dtype).removeprefix("torch.") for dtype in (shape.dtype, *chip.dtypes)]
        raise chip.cannot(f"a model in {names[0]}", f"Set --dtype to {' or '.join(names[1:])}")
    if shape.picked:
        return
    if shape.latent and not chip.has_fused_attention:
        raise chip.cannot("latent attention, which DeepSeek models have", _OTHER_MODEL)
    if shape.scaled_by and (shape.latent or not chip.has_fused_attention):
        own = str(shape.dtype).removeprefix("torch.")
        what = "latent attention" if shape.latent else "attention"
        raise chip.cannot(f"{what} on an int8 cache", f"Set --kv-cache-dtype to {own}")
    widths = {shape.key_width, shape.value_width}
    sizes = _page_sizes(chip, shape)
    if not sizes or (chip.cache_format == NZ and (len(widths) > 1 or shape.key_width % TILE)):
        raise chip.cannot(f"heads of width {' and '.join(map(str, widths))}", _OTHER_MODEL)
    if all(shape.block_size % size for size in sizes):
        raise chip.cannot(
            f"this model in blocks of {shape.block_size} tokens",
            f"Set --block-size to a multiple of {min(sizes)}",
        )


def _page_sizes(chip: Chip, shape: PageShape) -> list[int]:
    widest = max(shape.key_width, shape.value_width)
    return [size for size in chip.block_sizes if size * widest <= chip.largest_head_block]


def page_tokens(chip: Chip, shape: PageShape) -> int:
    fitting = (size for size in _page_sizes(chip, shape) if shape.block_size % size == 0)
    return shape.block_size if shape.picked else max(fitting)


def _sizes(shape: Shape) -> list[int]:
    """The bytes of a block's keys, of its values, and of any scales."""
    if isinstance(shape, StateShape):
        return [size + -size % _ALIGNMENT for size in shape.sizes]
    if shape.picked:
        return [shape.block_size * width * dtype.itemsize for dtype, width in parts_of(shape)]
    entries, width = shape.block_size * shape.heads, 1 if shape.scaled_by else shape.dtype.itemsize
    scales = [2 * entries * 4] if shape.scaled_by == "token" else []
    return [entries * shape.key_width * width, entries * shape.value_width * width, *scales]


def page_alignment(shape: Shape) -> int:
    """So that entries, and float pages, can be addressed across the pages between."""
    if isinstance(shape, StateShape) or not shape.picked or shape.value_width:
        return 1
    return math.lcm(shape.key_width if shape.scaled_by else _sizes(shape)[0], _ALIGNMENT)


def page_bytes(chip: Chip, shape: Shape) -> int:
    if isinstance(shape, PageShape):
        _require_page(chip, shape)
    return (size := sum(_sizes(shape))) + -size % page_alignment(shape)


def holds_state(page: PageShape, state: StateShape) -> bool:
    """Its two parts lie in those of the keys and of the values."""
    return all(a <= b for a, b in zip(_sizes(state), _sizes(page), strict=False))


def _slabs(memory: Tensor, blocks: int, sizes: list[int]) -> list[Tensor]:
    """Each is [blocks, bytes]."""
    slabs = memory[: blocks * sum(sizes)].split([blocks * size for size in sizes])
    return [slab.view(blocks, size) for slab, size in zip(slabs, sizes, strict=True)]


def _typed(part: Tensor, dtype: torch.dtype) -> Tensor:
    return part.view(dtype) if part.numel() else part.new_empty(part.shape, dtype=dtype)


def _in_slabs(memory: Tensor, blocks: int, shape: PageShape) -> LayerCache:
    keys, values, *scales = _slabs(memory, blocks, _sizes(shape))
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


def _picked(memory: Tensor, blocks: int, shape: PageShape, stride: int | None) -> LayerCache:
    """With a `stride`, its pages lie so far apart, and each has all its parts."""
    sizes = _sizes(shape)
    parts = (
        memory.as_strided((blocks, sum(sizes)), (stride, 1)).split(sizes, dim=1)
        if stride
        else _slabs(memory, blocks, sizes)
    )
    return LayerCache(
        *(
            _typed(part, dtype).view(blocks, shape.block_size, 1, width)
            for part, (dtype, width) in zip(parts, parts_of(shape), strict=True)
        )
    )


def _states(memory: Tensor, blocks: int, shape: StateShape, host: Shape) -> LayerCache:
    """In the slabs of the layer that shares its memory, so that both have a block in one place."""
    states, recent, *_ = _slabs(memory, blocks, _sizes(host))
    return LayerCache(_typed(states, shape.dtype), _typed(recent, shape.rows_dtype))


def _in_tiles(blocks: int, shape: PageShape, device: torch.device) -> LayerCache:
    """A format belongs to a whole allocation, so these cannot be views of one."""
    size = blocks, shape.heads * shape.key_width // TILE, shape.block_size, TILE
    keys, values = (
        torch_npu.empty_with_format(size, dtype=shape.dtype, device=device, acl_format=NZ).zero_()
        for _ in range(2)
    )
    return LayerCache(keys, values)


def _require_alike_where_shared(regions: Iterable[Region], blocks: int) -> None:
    """Otherwise one group's block would lie across other blocks of the other group."""
    spans = sorted({(r.offset, r.block_stride, *_sizes(r.shape)) for r in regions})
    for (offset, stride, *_), (following, *_) in pairwise(spans):
        if offset + blocks * stride > following:
            raise StartupError(
                "On Ascend, layers whose pages differ cannot share the cache. Pass "
                "--disable-hybrid-kv-cache-manager."
            )


def allocate_cache(
    chip: Chip, device: torch.device, size: int, blocks: int, regions: Mapping[str, Region]
) -> CachePool:
    paged = {
        r: r.shape
        for r in regions.values()
        if isinstance(r.shape, PageShape) and not r.shape.picked
    }
    _require_alike_where_shared(paged, blocks)
    is_tiled = chip.cache_format == NZ
    hosts = {} if is_tiled else {region.offset: shape for region, shape in paged.items()}
    needs_memory = not is_tiled or len(paged) < len(set(regions.values()))
    memory = torch.zeros(size * needs_memory, dtype=torch.uint8, device=device)

    def view(region: Region) -> LayerCache:
        own, shape = memory[region.offset :], region.shape
        if isinstance(shape, StateShape):
            return _states(own, blocks, shape, hosts.get(region.offset, shape))
        if shape.picked:
            is_alone = region.block_stride == page_bytes(chip, shape)
            return _picked(own, blocks, shape, None if is_alone else region.block_stride)
        page = replace(shape, block_size=page_tokens(chip, shape))
        pages = blocks * shape.block_size // page.block_size
        return _in_tiles(pages, page, device) if is_tiled else _in_slabs(own, pages, page)

    views = {region: view(region) for region in set(regions.values())}
    tiles = [each for region in paged for each in views[region].views if is_tiled]
    allocations = [*[memory] * needs_memory, *tiles]
    return CachePool(allocations, {name: views[each] for name, each in regions.items()}, blocks)


class AscendKVCache:
    """The NPU's `DeviceKVCache`."""

    # The attention operators index a layer's KV cache with 32 bits.
    max_layer_bytes: int | None = 2**31 - 1
    ssm_state_dtype: torch.dtype | None = None

    def __init__(self, chip: Chip, torch_device: torch.device) -> None:
        self._chip, self._torch_device = chip, torch_device
        self.separate_ssm_memory = chip.cache_format == NZ

    def page_size_bytes(self, shape: Shape) -> int:
        return page_bytes(self._chip, shape)

    def block_alignment(self, shape: Shape) -> int:
        return page_alignment(shape)

    def kernel_block_size(self, shape: PageShape) -> int:
        return page_tokens(self._chip, shape)

    def fits_ssm_state(self, block: PageShape, state: StateShape) -> bool:
        return holds_state(block, state)

    def allocate(self, size: int, num_blocks: int, regions: Mapping[str, Region]) -> CachePool:
        return allocate_cache(self._chip, self._torch_device, size, num_blocks, regions)
