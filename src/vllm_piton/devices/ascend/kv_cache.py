"""The KV cache layout on Ascend: per layer, one contiguous tensor for K and one for V.

In ND format that is the reference layout, [num_blocks, block_size, num_kv_heads, head_size]. In NZ
format it is [num_blocks, num_kv_heads * head_size / 16, block_size, 16].

FIA is fused infer attention, the vendor's attention operator.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise, product

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import NZ, TILE, Chip
from vllm_piton.devices.ascend.kv_sizes import (
    block_alignment,
    entry_layout,
    fits_ssm_state,
    kernel_block_size,
    page_size_bytes,
    part_bytes,
)
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.raw_blocks import KVCachePool
from vllm_piton.kv_cache.spec import (
    CacheShape,
    KVBlockShape,
    LayerKVCache,
    LayerRegion,
    SSMStateShape,
)


def _slabs(memory: Tensor, num_blocks: int, sizes: list[int]) -> list[Tensor]:
    """Split `memory` into consecutive tensors of [num_blocks, size] bytes, one per size."""
    slabs = memory[: num_blocks * sum(sizes)].split([num_blocks * size for size in sizes])
    return [slab.view(num_blocks, size) for slab, size in zip(slabs, sizes, strict=True)]


def _typed(part: Tensor, dtype: torch.dtype) -> Tensor:
    return part.view(dtype) if part.numel() else part.new_empty(part.shape, dtype=dtype)


def _nd_views(memory: Tensor, num_blocks: int, shape: KVBlockShape) -> LayerKVCache:
    keys, values, *scales = _slabs(memory, num_blocks, part_bytes(shape))
    dtype = torch.int8 if shape.scaled_by else shape.dtype
    entries = num_blocks, shape.block_size, shape.num_heads
    return LayerKVCache(
        keys.view(dtype).view(*entries, -1),
        values.view(dtype).view(*entries, -1),
        # FIA takes the K scales and the V scales each as [num_blocks, num_kv_heads, block_size].
        *(
            slab.view(torch.float32).view(2, num_blocks, shape.num_heads, -1).permute(1, 3, 2, 0)
            for slab in scales
        ),
    )


def _parts(memory: Tensor, num_blocks: int, shape: CacheShape, stride: int | None) -> list[Tensor]:
    """Return each part's bytes [num_blocks, size]. With `stride`, a block holds all its parts."""
    sizes = part_bytes(shape)
    if not stride:
        return _slabs(memory, num_blocks, sizes)
    return list(memory.as_strided((num_blocks, sum(sizes)), (stride, 1)).split(sizes, dim=1))


def _dsa_views(parts: list[Tensor], shape: KVBlockShape) -> LayerKVCache:
    return LayerKVCache(
        *(
            _typed(part, dtype).view(len(part), shape.block_size, 1, entry_size)
            for part, (dtype, entry_size) in zip(parts, entry_layout(shape), strict=True)
        )
    )


def _ssm_views(parts: list[Tensor], shape: SSMStateShape) -> LayerKVCache:
    ssm_state, conv_state, *_ = parts
    return LayerKVCache(_typed(ssm_state, shape.dtype), _typed(conv_state, shape.conv_dtype))


def _allocate_nz(num_blocks: int, shape: KVBlockShape, device: torch.device) -> LayerKVCache:
    """Allocate K and V in NZ. A format applies to a whole allocation, so these are not views."""
    size = num_blocks, shape.num_heads * shape.head_size // TILE, shape.block_size, TILE
    keys, values = (
        torch_npu.empty_with_format(size, dtype=shape.dtype, device=device, acl_format=NZ).zero_()
        for _ in range(2)
    )
    return LayerKVCache(keys, values)


def _require_alike_where_shared(regions: Iterable[LayerRegion], num_blocks: int) -> None:
    """Raise if layers with different layouts share memory: their blocks would overlap."""
    spans = sorted({(r.offset, r.block_stride, *part_bytes(r.shape)) for r in regions})
    for (offset, stride, *_), (following, *_) in pairwise(spans):
        if offset + num_blocks * stride > following:
            raise StartupError(
                "On Ascend, layers with different block layouts cannot share the KV cache. Pass "
                "--disable-hybrid-kv-cache-manager."
            )


def _require_apart_from_dsa(
    paged: Iterable[LayerRegion], dsa: Iterable[LayerRegion], num_blocks: int
) -> None:
    """Raise if a paged attention layer, whose K and V are contiguous, lies among DSA's blocks."""
    for pair in product(paged, dsa):
        first, second = sorted(pair, key=lambda region: region.offset)
        if first.offset + num_blocks * first.block_stride > second.offset:
            raise StartupError(
                "On Ascend, a drafter with dense attention cannot share this model's KV cache. In "
                "--speculative-config, choose the method mtp, ngram or suffix."
            )


def _spans(regions: Iterable[LayerRegion], num_blocks: int, size: int) -> list[range]:
    """Return the byte ranges that the regions cover. Regions that overlap have one together."""
    spans: list[range] = []
    for offset, stride, _ in sorted(regions, key=lambda region: region.offset):
        stop = min(offset + num_blocks * stride, size)
        if spans and offset < spans[-1].stop:
            spans[-1] = range(spans[-1].start, max(stop, spans[-1].stop))
        else:
            spans.append(range(offset, stop))
    return spans


def allocate_kv_cache(
    chip: Chip, device: torch.device, size: int, num_blocks: int, regions: Mapping[str, LayerRegion]
) -> KVCachePool:
    """Allocate a zeroed KV cache of `size` bytes, with views for each layer in `regions`.

    Each layer has its own allocation, as in vllm-ascend, unless its blocks lie among another's.
    """
    paged = {
        r: r.shape
        for r in regions.values()
        if isinstance(r.shape, KVBlockShape) and not r.shape.is_dsa
    }
    dsa = [r for r in regions.values() if isinstance(r.shape, KVBlockShape) and r.shape.is_dsa]
    is_nz, has_dsa = chip.cache_format == NZ, bool(dsa)
    _require_apart_from_dsa(() if is_nz else paged, dsa, num_blocks)
    _require_alike_where_shared(paged, num_blocks)
    shape_at_offset = {} if is_nz else {region.offset: shape for region, shape in paged.items()}
    in_bytes = [region for region in regions.values() if not (is_nz and region in paged)]
    memories = {
        span: torch.zeros(len(span), dtype=torch.uint8, device=device)
        for span in _spans(in_bytes, num_blocks, size)
    }

    def memory_from(offset: int) -> Tensor:
        return next(
            memory[offset - span.start :] for span, memory in memories.items() if offset in span
        )

    def view(region: LayerRegion) -> LayerKVCache:
        shape = region.shape
        if isinstance(shape, SSMStateShape):
            # In the layout of the layer that shares the memory, a block ID means the same bytes.
            layout = shape_at_offset.get(region.offset, shape)
            stride = region.block_stride if has_dsa else None
            return _ssm_views(_parts(memory_from(region.offset), num_blocks, layout, stride), shape)
        if shape.is_dsa:
            is_alone = region.block_stride == page_size_bytes(chip, shape)
            stride = None if is_alone else region.block_stride
            return _dsa_views(_parts(memory_from(region.offset), num_blocks, shape, stride), shape)
        kernel_shape = replace(shape, block_size=kernel_block_size(chip, shape))
        num_kernel_blocks = num_blocks * shape.block_size // kernel_shape.block_size
        return (
            _allocate_nz(num_kernel_blocks, kernel_shape, device)
            if is_nz
            else _nd_views(memory_from(region.offset), num_kernel_blocks, kernel_shape)
        )

    views = {region: view(region) for region in set(regions.values())}
    nz_tensors = [tensor for region in paged for tensor in views[region].views if is_nz]
    allocations = [*memories.values(), *nz_tensors]
    return KVCachePool(
        allocations, {name: views[region] for name, region in regions.items()}, num_blocks
    )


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
        return block_alignment(shape)

    def kernel_block_size(self, shape: KVBlockShape) -> int:
        return kernel_block_size(self._chip, shape)

    def fits_ssm_state(self, block: KVBlockShape, state: SSMStateShape) -> bool:
        return fits_ssm_state(block, state)

    def allocate(
        self, size: int, num_blocks: int, regions: Mapping[str, LayerRegion]
    ) -> KVCachePool:
        return allocate_kv_cache(self._chip, self._torch_device, size, num_blocks, regions)
