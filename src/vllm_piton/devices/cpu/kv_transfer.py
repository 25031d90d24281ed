"""Single tokens out of the pages and into them, without rounding them again."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.cpu._native import PANEL, Launcher
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache


def _from_panels(cache: LayerKVCache, block_size: int, slots: Tensor) -> list[Tensor]:
    numbers, places = (slots // PANEL).unique(return_inverse=True)
    where = numbers * PANEL // block_size, slice(None), numbers % (block_size // PANEL)
    keys, values = cache.keys[where], cache.values[where]
    # In bfloat16, two neighbouring depths lie side by side: elements of a key, or tokens of values.
    pair, (count, heads, *_) = 2 if keys.dtype == torch.bfloat16 else 1, keys.shape
    keys = keys.view(count, heads, -1, PANEL, pair).permute(0, 3, 1, 2, 4)
    values = values.view(count, heads, -1, PANEL // pair, PANEL, pair).permute(0, 3, 5, 1, 2, 4)
    rows = places * PANEL + slots % PANEL
    return [x.reshape(count * PANEL, heads, -1).index_select(0, rows) for x in (keys, values)]


def read_tokens(cache: LayerKVCache, shape: KVBlockShape, slots: Tensor) -> list[Tensor]:
    if cache.keys.dim() == 5:
        keys, values, *scales = _from_panels(cache, shape.block_size, slots)
    else:
        blocks, offsets = slots // shape.block_size, slots % shape.block_size
        keys, values, *scales = (view[blocks, :, offsets] for view in cache.views)
    return [keys[..., : shape.head_size], values[..., : shape.head_size_v], *scales]


def write_tokens(
    launch: Launcher, cache: LayerKVCache, slots: Tensor, parts: Sequence[Tensor]
) -> None:
    if cache.keys.dim() == 5:
        launch.write_kv_cache(parts[0], parts[1], *cache, slots)
        return
    blocks, offsets = slots // cache.keys.shape[2], slots % cache.keys.shape[2]
    for view, part in zip(cache.views, parts, strict=True):
        view[blocks, :, offsets] = functional.pad(part, (0, view.shape[-1] - part.shape[-1]))


class CpuKVTransfer:
    """The CPU's `DeviceKVTransfer`."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def read_tokens(
        self, kv_cache: LayerKVCache, shape: KVBlockShape, slots: Tensor
    ) -> list[Tensor]:
        return read_tokens(kv_cache, shape, slots)

    def write_tokens(
        self, kv_cache: LayerKVCache, shape: KVBlockShape, slots: Tensor, parts: Sequence[Tensor]
    ) -> None:
        write_tokens(self._launcher, kv_cache, slots, parts)

    def allocate_buffer(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8)

    def prepare_mooncake(self, endpoints_folder: str | None) -> str:
        if endpoints_folder:
            raise StartupError("ascend_local_comm_res_path is for an NPU. Leave it out.")
        return "tcp"
