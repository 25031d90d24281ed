"""Gathers and scatters a KV chunk's tokens in each of Ascend's KV cache layouts, for KV transfer.

`gather` and `scatter` run on the main stream, with tensors [num_tokens, num_kv_heads, size].
`after_gather` and `before_scatter` convert those to and from the wire's fields, on the host.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import ND, NZ, TILE, Chip
from vllm_piton.devices.ascend.copies import AscendCopies
from vllm_piton.devices.ascend.dsa_cache import DsaCache, quantize_per_token
from vllm_piton.devices.ascend.per_step import PerStep
from vllm_piton.devices.ascend.prompt_attention import gather_slots
from vllm_piton.devices.ascend.write_kv_cache import (
    has_split_rope,
    join_pairs,
    scale_indices,
    store_scales,
    write_kv_cache,
)
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache


class ChunkSlots:
    """The slots of one KV chunk, and the indices on the NPU that all layers derive from them."""

    def __init__(self, copies: AscendCopies, slots: bytes) -> None:
        """`slots` are the bytes of an int32 array."""
        self._copies, self._slots = copies, torch.frombuffer(bytearray(slots), dtype=torch.int32)
        self._indices: dict[Hashable, Tensor] = {}
        self.per_step = PerStep()

    def __len__(self) -> int:
        return len(self._slots)

    def indices(self, compute: Callable[..., Tensor] = torch.clone, *args: int) -> Tensor:
        """Return `compute(slots, *args)` on the NPU: computed on the host, and uploaded once."""
        if (key := (compute, args)) not in self._indices:
            (self._indices[key],) = uploaded = self._copies.upload(compute(self._slots, *args))
            self.per_step.add_inputs(uploaded)
        return self._indices[key]


def gather(chip: Chip, cache: LayerKVCache, shape: KVBlockShape, slots: ChunkSlots) -> list[Tensor]:
    """Return copies of K, V and any per-token scales at `slots`, as the KV cache has them."""
    if shape.is_dsa:
        block_ids = slots.indices(torch.floor_divide, shape.block_size)
        offsets = slots.indices(torch.remainder, shape.block_size)
        sizes = shape.head_size, shape.head_size_v
        entries = DsaCache(*cache.dsa_args).read_raw(block_ids, offsets, sizes, shape.dtype)
        return [part[:, None] for part in entries if part is not None]
    tokens = len(slots), shape.num_heads
    if chip.cache_format == NZ:
        # No operator can index an NZ tensor. In ND, its tiles lie as the heads of a scale table do.
        rows = slots.indices(scale_indices, *cache.keys.shape[1:3])
        tiles = (torch_npu.npu_format_cast(view, ND).view(-1, TILE) for view in cache.views)
        return [x.index_select(0, rows).view(*tokens, -1) for x in tiles]
    parts = [gather_slots(x, slots.indices()) for x in (cache.keys, cache.values)]
    if cache.token_scales is not None:
        # Index in storage order, or torch_npu would first copy the whole scale table.
        tables = cache.token_scales.permute(3, 0, 2, 1)
        scales = tables.view(2, -1).index_select(1, slots.indices(scale_indices, *tables.shape[2:]))
        parts.append(scales.view(2, *tokens).permute(1, 2, 0))
    return parts


def after_gather(cache: LayerKVCache, shape: KVBlockShape, parts: Sequence[Tensor]) -> list[Tensor]:
    """Turn host copies of what `gather` returns into the fields that any device reads."""
    keys, values, *scales = parts
    if not shape.is_dsa:
        is_split = has_split_rope(cache.keys, cache.values)
        return [keys, join_pairs(values) if is_split else values, *scales]
    if not scales:
        return [keys, values]
    # The NPU keeps the RoPE part of an int8 entry unquantized.
    values, value_scales = (
        quantize_per_token(values) if shape.head_size_v else (keys[..., :0], scales[0])
    )
    return [keys, values, torch.cat((scales[0], value_scales), dim=-1)]


def before_scatter(shape: KVBlockShape, fields: Sequence[Tensor]) -> Sequence[Tensor]:
    """Turn the fields that any device writes into the host tensors to upload for `scatter`."""
    if not (shape.is_dsa and shape.scaled_by):
        return fields
    keys, values, scales = fields
    return keys, (values * scales[..., 1:]).to(shape.dtype), scales[..., :1]


def scatter(
    chip: Chip, cache: LayerKVCache, shape: KVBlockShape, slots: ChunkSlots, parts: Sequence[Tensor]
) -> None:
    """Write K, V and any per-token scales of all KV heads to `slots`."""
    if shape.is_dsa:
        keys, values, *scales = (part[:, 0] for part in parts)
        DsaCache(*cache.dsa_args).write(
            slots.indices(),
            keys,
            values if shape.head_size_v else None,
            *scales,
            per_step=slots.per_step,
        )
        return
    keys, values, *scales = parts
    caches = cache.keys, cache.values
    write_kv_cache(chip, slots.per_step, keys, values, *caches, None, None, slots.indices())
    if cache.token_scales is not None:
        tables = cache.token_scales.permute(3, 0, 2, 1)
        indices = slots.indices(scale_indices, *tables.shape[2:])
        for table, new_scales in zip(tables, scales[0].unbind(-1), strict=True):
            store_scales(table, indices, new_scales.contiguous())
