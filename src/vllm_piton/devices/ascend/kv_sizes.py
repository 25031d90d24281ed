"""Which KV cache blocks an Ascend chip can use, and their sizes. This needs no torch_npu."""

import math

import torch

from vllm_piton.devices.ascend.chips import NZ, TILE, Chip
from vllm_piton.kv_cache.spec import CacheShape, KVBlockShape, SSMStateShape

_OTHER_MODEL = "Choose another model"
_ALIGNMENT = 32
# The latent and the RoPE part of a key, which are the only sizes that the MLA operators take.
MLA_HEAD_SIZES = 512, 64
# In an int8 DSA cache, this many of a key's channels share a scale.
SCALE_TILE = 128


def entry_layout(shape: KVBlockShape) -> list[tuple[torch.dtype, int]]:
    """Return the dtype and the element count of one entry in each view of the KV cache."""
    key_size, value_size = shape.head_size, shape.head_size_v
    if not shape.scaled_by:
        return [(shape.dtype, key_size), (shape.dtype, value_size)]
    if not value_size:
        return [(torch.int8, key_size), (torch.int8, 0), (torch.float16, 1)]
    return [
        (torch.int8, key_size + 2 * value_size + 4 * -(-key_size // SCALE_TILE)),
        (torch.int8, 0),
    ]


def _require_supported(chip: Chip, shape: KVBlockShape) -> None:
    if shape.dtype not in chip.dtypes:
        names = [str(dtype).removeprefix("torch.") for dtype in (shape.dtype, *chip.dtypes)]
        raise chip.unsupported(f"a model in {names[0]}", f"Set --dtype to {' or '.join(names[1:])}")
    if shape.is_dsa:
        return
    if shape.is_mla and not chip.has_fused_attention:
        raise chip.unsupported("MLA, which DeepSeek models have", _OTHER_MODEL)
    if shape.scaled_by and (shape.is_mla or not chip.has_fused_attention):
        model_dtype = str(shape.dtype).removeprefix("torch.")
        what = "MLA" if shape.is_mla else "attention"
        raise chip.unsupported(
            f"{what} on an int8 KV cache", f"Set --kv-cache-dtype to {model_dtype}"
        )
    head_sizes = {shape.head_size, shape.head_size_v}
    # The kernels know an MLA KV cache by these sizes.
    if not shape.is_mla and (shape.head_size, shape.head_size_v) == MLA_HEAD_SIZES:
        raise chip.unsupported("attention with the head sizes of MLA", _OTHER_MODEL)
    sizes = _kernel_block_sizes(chip, shape)
    if not sizes or (chip.cache_format == NZ and (len(head_sizes) > 1 or shape.head_size % TILE)):
        raise chip.unsupported(f"head size {' and '.join(map(str, head_sizes))}", _OTHER_MODEL)
    if all(shape.block_size % size for size in sizes):
        raise chip.unsupported(
            f"this model in blocks of {shape.block_size} tokens",
            f"Set --block-size to a multiple of {min(sizes)}",
        )


def _kernel_block_sizes(chip: Chip, shape: KVBlockShape) -> list[int]:
    max_head_size = max(shape.head_size, shape.head_size_v)
    return [
        size for size in chip.block_sizes if size * max_head_size <= chip.max_head_block_elements
    ]


def kernel_block_size(chip: Chip, shape: KVBlockShape) -> int:
    """Return the largest divisor of vLLM's block size that the chip's attention kernels take.

    A DSA KV cache keeps vLLM's block size.
    """
    fitting = (size for size in _kernel_block_sizes(chip, shape) if shape.block_size % size == 0)
    return shape.block_size if shape.is_dsa else max(fitting)


def part_bytes(shape: CacheShape) -> list[int]:
    """Return the bytes of one block's K, V and any scales, or of its two SSM states."""
    if isinstance(shape, SSMStateShape):
        return [size + -size % _ALIGNMENT for size in shape.state_bytes]
    if shape.is_dsa:
        return [shape.block_size * size * dtype.itemsize for dtype, size in entry_layout(shape)]
    entries = shape.block_size * shape.num_heads
    itemsize = 1 if shape.scaled_by else shape.dtype.itemsize
    scales = [2 * entries * 4] if shape.scaled_by == "token" else []
    return [entries * shape.head_size * itemsize, entries * shape.head_size_v * itemsize, *scales]


def block_alignment(shape: CacheShape) -> int:
    """Return what must divide the block stride, so that DSA can index across strided blocks."""
    if isinstance(shape, SSMStateShape) or not shape.is_dsa or shape.head_size_v:
        return 1
    return math.lcm(shape.head_size if shape.scaled_by else part_bytes(shape)[0], _ALIGNMENT)


def page_size_bytes(chip: Chip, shape: CacheShape) -> int:
    """Return the bytes of one block of one layer, or raise if the chip cannot run that shape."""
    if isinstance(shape, KVBlockShape):
        _require_supported(chip, shape)
    return (size := sum(part_bytes(shape))) + -size % block_alignment(shape)


def fits_ssm_state(kv_shape: KVBlockShape, state: SSMStateShape) -> bool:
    """Whether `ssm_state` fits in one block's K and `conv_state` in its V, or both in DSA's."""
    if kv_shape.is_dsa:
        return sum(part_bytes(state)) <= sum(part_bytes(kv_shape))
    return all(a <= b for a, b in zip(part_bytes(state), part_bytes(kv_shape), strict=False))
