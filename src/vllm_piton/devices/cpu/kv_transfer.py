"""Copies tokens out of the CPU's KV cache and into it, for P/D disaggregation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.cpu._native import Launcher
from vllm_piton.devices.interface.kv_transfer import (
    PendingRead,
    PendingWrite,
    StagedWrite,
    StateUpdate,
    no_wait,
)
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache


def read_tokens(
    launcher: Launcher, kv_cache: LayerKVCache, shape: KVBlockShape, slots: Tensor
) -> list[Tensor]:
    """Return the keys, values and any scales in `slots`, each [num_tokens, num_kv_heads, size]."""
    if kv_cache.keys.dim() == 5:
        sizes = shape.head_size, shape.head_size_v
        # Side by side, they already have the layout of a store entry.
        both = kv_cache.keys.new_empty(len(slots), shape.num_heads, sum(sizes))
        keys, values = both.split_with_sizes(sizes, dim=-1)
        launcher.read_kv_cache(keys, values, kv_cache.keys, kv_cache.values, slots)
        return [keys, values]
    blocks, offsets = slots // shape.block_size, slots % shape.block_size
    keys, values, *scales = (view[blocks, :, offsets] for view in kv_cache.views)
    return [keys[..., : shape.head_size], values[..., : shape.head_size_v], *scales]


def write_tokens(
    launcher: Launcher, kv_cache: LayerKVCache, slots: Tensor, parts: Sequence[Tensor]
) -> None:
    """Store `parts`, as `read_tokens` returns them, in `slots` without quantizing again."""
    if kv_cache.keys.dim() == 5:
        launcher.write_kv_cache(parts[0], parts[1], *kv_cache, slots)
        return
    blocks, offsets = slots // kv_cache.keys.shape[2], slots % kv_cache.keys.shape[2]
    for view, part in zip(kv_cache.views, parts, strict=True):
        view[blocks, :, offsets] = functional.pad(part, (0, view.shape[-1] - part.shape[-1]))


class CpuKVTransfer:
    """The CPU's `DeviceKVTransfer`."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def read_tokens(
        self, kv_cache: LayerKVCache, shape: KVBlockShape, slots: Tensor, heads: slice
    ) -> PendingRead:
        parts = read_tokens(self._launcher, kv_cache, shape, slots)
        if heads != slice(0, shape.num_heads):
            parts = [part[:, heads] for part in parts]
        return lambda: parts

    def stage_tokens(
        self,
        kv_cache: LayerKVCache,
        shape: KVBlockShape,
        slots: Tensor,
        heads: slice,
        parts: Sequence[Tensor],
    ) -> StagedWrite:
        def write() -> PendingWrite:
            all_heads = parts
            # The kernel writes all KV heads, so the others are read first.
            if parts[0].shape[1] < shape.num_heads:
                stored = read_tokens(self._launcher, kv_cache, shape, slots)
                all_heads = [x.contiguous() for x in stored]
                for whole, part in zip(all_heads, parts, strict=True):
                    whole[:, heads] = part
            write_tokens(self._launcher, kv_cache, slots, all_heads)
            return no_wait

        return write

    def read_states(self, views: Sequence[Tensor]) -> PendingRead:
        return lambda: views

    def stage_states(self, updates: Sequence[StateUpdate]) -> StagedWrite:
        def write() -> PendingWrite:
            for view, values, mask in updates:
                view.copy_(values if mask is None else torch.where(mask, values, view))
            return no_wait

        return write

    def attach_thread(self) -> None:
        pass

    def allocate_buffer(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8)

    def prepare_mooncake(self, endpoints_folder: str | None) -> str:
        if endpoints_folder:
            raise StartupError("ascend_local_comm_res_path is for an NPU. Leave it out.")
        return "tcp"
