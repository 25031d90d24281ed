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
from vllm_piton.devices.ascend.dsa_cache import entry_layout
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.raw_blocks import KVCachePool
from vllm_piton.kv_cache.spec import (
    CacheShape,
    KVBlockShape,
    LayerKVCache,
    LayerRegion,
    SSMStateShape,
)

_OTHER_MODEL = "Choose another model"
_ALIGNMENT = 32


def _require_supported(chip: Chip, shape: KVBlockShape) -> None:
    if shape.dtype not in chip.dtypes:
        names = [str(dtype).removeprefix("torch.") for dtype in (shape.dtype, *chip.dtypes)]
        raise chip.unsupported(f"a model in {names[0]}", f"Set --dtype to {' or '.join(names[1:])}")
    if shape.is_dsa:
        return
    if shape.is_mla and not chip.has_fused_attention:
        raise chip.unsupported("latent attention, which DeepSeek models have", _OTHER_MODEL)
    if shape.scaled_by and (shape.is_mla or not chip.has_fused_attention):
        own = str(shape.dtype).removeprefix("torch.")
        what = "latent attention" if shape.is_mla else "attention"
        raise chip.unsupported(f"{what} on an int8 cache", f"Set --kv-cache-dtype to {own}")
    widths = {shape.head_size, shape.head_size_v}
    sizes = _kernel_block_sizes(chip, shape)
    if not sizes or (chip.cache_format == NZ and (len(widths) > 1 or shape.head_size % TILE)):
        raise chip.unsupported(f"heads of width {' and '.join(map(str, widths))}", _OTHER_MODEL)
    if all(shape.block_size % size for size in sizes):
        raise chip.unsupported(
            f"this model in blocks of {shape.block_size} tokens",
            f"Set --block-size to a multiple of {min(sizes)}",
        )


def _kernel_block_sizes(chip: Chip, shape: KVBlockShape) -> list[int]:
    widest = max(shape.head_size, shape.head_size_v)
    return [size for size in chip.block_sizes if size * widest <= chip.max_head_block_elements]


def kernel_block_size(chip: Chip, shape: KVBlockShape) -> int:
    fitting = (size for size in _kernel_block_sizes(chip, shape) if shape.block_size % size == 0)
    return shape.block_size if shape.is_dsa else max(fitting)


def _part_bytes(shape: CacheShape) -> list[int]:
    """The bytes of a block's keys, of its values, and of any scales."""
    if isinstance(shape, SSMStateShape):
        return [size + -size % _ALIGNMENT for size in shape.state_bytes]
    if shape.is_dsa:
        return [shape.block_size * width * dtype.itemsize for dtype, width in entry_layout(shape)]
    entries, width = (
        shape.block_size * shape.num_heads,
        1 if shape.scaled_by else shape.dtype.itemsize,
    )
    scales = [2 * entries * 4] if shape.scaled_by == "token" else []
    return [entries * shape.head_size * width, entries * shape.head_size_v * width, *scales]


def page_alignment(shape: CacheShape) -> int:
    """So that entries, and float pages, can be addressed across the pages between."""
    if isinstance(shape, SSMStateShape) or not shape.is_dsa or shape.head_size_v:
        return 1
    return math.lcm(shape.head_size if shape.scaled_by else _part_bytes(shape)[0], _ALIGNMENT)


def page_size_bytes(chip: Chip, shape: CacheShape) -> int:
    if isinstance(shape, KVBlockShape):
        _require_supported(chip, shape)
    return (size := sum(_part_bytes(shape))) + -size % page_alignment(shape)


def holds_ssm_state(page: KVBlockShape, state: SSMStateShape) -> bool:
    """Its two parts lie in those of the keys and of the values."""
    return all(a <= b for a, b in zip(_part_bytes(state), _part_bytes(page), strict=False))


def _slabs(memory: Tensor, blocks: int, sizes: list[int]) -> list[Tensor]:
    """Each is [blocks, bytes]."""
    slabs = memory[: blocks * sum(sizes)].split([blocks * size for size in sizes])
    return [slab.view(blocks, size) for slab, size in zip(slabs, sizes, strict=True)]


def _typed(part: Tensor, dtype: torch.dtype) -> Tensor:
    return part.view(dtype) if part.numel() else part.new_empty(part.shape, dtype=dtype)


def _nd_views(memory: Tensor, blocks: int, shape: KVBlockShape) -> LayerKVCache:
    keys, values, *scales = _slabs(memory, blocks, _part_bytes(shape))
    dtype = torch.int8 if shape.scaled_by else shape.dtype
    entries = blocks, shape.block_size, shape.num_heads
    return LayerKVCache(
        keys.view(dtype).view(*entries, -1),
        values.view(dtype).view(*entries, -1),
        # Attention takes those of the keys, and those of the values, as [blocks, heads, tokens].
        *(
            each.view(torch.float32).view(2, blocks, shape.num_heads, -1).permute(1, 3, 2, 0)
            for each in scales
        ),
    )


def _dsa_views(
    memory: Tensor, blocks: int, shape: KVBlockShape, stride: int | None
) -> LayerKVCache:
    """With a `stride`, its pages lie so far apart, and each has all its parts."""
    sizes = _part_bytes(shape)
    parts = (
        memory.as_strided((blocks, sum(sizes)), (stride, 1)).split(sizes, dim=1)
        if stride
        else _slabs(memory, blocks, sizes)
    )
    return LayerKVCache(
        *(
            _typed(part, dtype).view(blocks, shape.block_size, 1, width)
            for part, (dtype, width) in zip(parts, entry_layout(shape), strict=True)
        )
    )


def _ssm_views(memory: Tensor, blocks: int, shape: SSMStateShape, host: CacheShape) -> LayerKVCache:
    """In the slabs of the layer that shares its memory, so that both have a block in one place."""
    states, recent, *_ = _slabs(memory, blocks, _part_bytes(host))
    return LayerKVCache(_typed(states, shape.dtype), _typed(recent, shape.conv_dtype))


def _allocate_nz(blocks: int, shape: KVBlockShape, device: torch.device) -> LayerKVCache:
    """A format belongs to a whole allocation, so these cannot be views of one."""
    size = blocks, shape.num_heads * shape.head_size // TILE, shape.block_size, TILE
    keys, values = (
        torch_npu.empty_with_format(size, dtype=shape.dtype, device=device, acl_format=NZ).zero_()
        for _ in range(2)
    )
    return LayerKVCache(keys, values)


def _require_alike_where_shared(regions: Iterable[LayerRegion], blocks: int) -> None:
    """Otherwise one group's block would lie across other blocks of the other group."""
    spans = sorted({(r.offset, r.block_stride, *_part_bytes(r.shape)) for r in regions})
    for (offset, stride, *_), (following, *_) in pairwise(spans):
        if offset + blocks * stride > following:
            raise StartupError(
                "On Ascend, layers whose pages differ cannot share the cache. Pass "
                "--disable-hybrid-kv-cache-manager."
            )


def allocate_kv_cache(
    chip: Chip, device: torch.device, size: int, blocks: int, regions: Mapping[str, LayerRegion]
) -> KVCachePool:
    paged = {
        r: r.shape
        for r in regions.values()
        if isinstance(r.shape, KVBlockShape) and not r.shape.is_dsa
    }
    _require_alike_where_shared(paged, blocks)
    is_tiled = chip.cache_format == NZ
    hosts = {} if is_tiled else {region.offset: shape for region, shape in paged.items()}
    needs_memory = not is_tiled or len(paged) < len(set(regions.values()))
    memory = torch.zeros(size * needs_memory, dtype=torch.uint8, device=device)

    def view(region: LayerRegion) -> LayerKVCache:
        own, shape = memory[region.offset :], region.shape
        if isinstance(shape, SSMStateShape):
            return _ssm_views(own, blocks, shape, hosts.get(region.offset, shape))
        if shape.is_dsa:
            is_alone = region.block_stride == page_size_bytes(chip, shape)
            return _dsa_views(own, blocks, shape, None if is_alone else region.block_stride)
        page = replace(shape, block_size=kernel_block_size(chip, shape))
        pages = blocks * shape.block_size // page.block_size
        return _allocate_nz(pages, page, device) if is_tiled else _nd_views(own, pages, page)

    views = {region: view(region) for region in set(regions.values())}
    tiles = [each for region in paged for each in views[region].views if is_tiled]
    allocations = [*[memory] * needs_memory, *tiles]
    return KVCachePool(allocations, {name: views[each] for name, each in regions.items()}, blocks)


class AscendKVCache:
    """The NPU's `DeviceKVCache`."""

    # The attention operators index a layer's KV cache with 32 bits.
    max_layer_bytes: int | None = 2**31 - 1
    ssm_state_dtype: torch.dtype | None = None

    def __init__(self, chip: Chip, torch_device: torch.device) -> None:
        self._chip, self._torch_device = chip, torch_device
        self.separate_ssm_memory = chip.cache_format == NZ

    def page_size_bytes(self, shape: CacheShape) -> int:
        return page_size_bytes(self._chip, shape)

    def block_alignment(self, shape: CacheShape) -> int:
        return page_alignment(shape)

    def kernel_block_size(self, shape: KVBlockShape) -> int:
        return kernel_block_size(self._chip, shape)

    def fits_ssm_state(self, block: KVBlockShape, state: SSMStateShape) -> bool:
        return holds_ssm_state(block, state)

    def allocate(
        self, size: int, num_blocks: int, regions: Mapping[str, LayerRegion]
    ) -> KVCachePool:
        return allocate_kv_cache(self._chip, self._torch_device, size, num_blocks, regions)
