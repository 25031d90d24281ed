"""Single tokens between the card's cache and the host, and what Mooncake's engine needs."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import ND, NZ, Chip
from vllm_piton.devices.ascend.dsa_cache import DsaCache, quantize_per_token
from vllm_piton.devices.ascend.kv_cache import kernel_block_size
from vllm_piton.devices.ascend.write_kv_cache import store_scales, write_kv_cache
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache

ENDPOINT_VARIABLE = "ASCEND_LOCAL_COMM_RES"


def read_tokens(
    chip: Chip, cache: LayerKVCache, shape: KVBlockShape, slots: Tensor
) -> list[Tensor]:
    if shape.is_dsa:
        return _read_entries(cache, shape, slots.to(cache.keys.device))
    size = kernel_block_size(chip, shape)
    blocks, places = (slots // size).unique(return_inverse=True)
    rows, blocks = places * size + slots % size, blocks.to(cache.keys.device)
    if chip.cache_format == NZ:
        # No operator picks blocks of an NZ tensor.
        plain = (torch_npu.npu_format_cast(view, ND) for view in cache.views)
        pages = [view.index_select(0, blocks).cpu().transpose(1, 2) for view in plain]
    else:
        pages = [view.index_select(0, blocks).cpu() for view in (cache.keys, cache.values)]
    if cache.token_scales is not None:
        # Picked in the order in which they lie, or the whole table would be copied first.
        picked = cache.token_scales.permute(3, 0, 2, 1).index_select(1, blocks)
        pages.append(picked.cpu().permute(1, 3, 2, 0))
    return [own.reshape(len(blocks) * size, shape.num_heads, -1)[rows] for own in pages]


def _read_entries(cache: LayerKVCache, shape: KVBlockShape, slots: Tensor) -> list[Tensor]:
    where = (slots // shape.block_size, slots % shape.block_size)
    widths = (shape.head_size, shape.head_size_v)
    keys, values, scales = DsaCache(*cache.dsa_args).read_raw(*where, widths, shape.dtype)
    parts = [keys.cpu(), values.cpu()]
    if scales is not None:
        codes, own = (
            quantize_per_token(parts[1]) if shape.head_size_v else (parts[0][:, :0], scales.cpu())
        )
        parts = [parts[0], codes, torch.cat((scales.cpu(), own), dim=1)]
    return [each[:, None] for each in parts]


def _write_entries(
    cache: LayerKVCache, shape: KVBlockShape, slots: Tensor, parts: Sequence[Tensor]
) -> None:
    keys, values, *scales = (each[:, 0] for each in parts)
    values = (values * scales[0][:, 1:]).to(shape.dtype) if scales else values
    own = [each[:, :1] for each in scales]
    DsaCache(*cache.dsa_args).write(slots, keys, values if shape.head_size_v else None, *own)


def write_tokens(
    chip: Chip, cache: LayerKVCache, shape: KVBlockShape, slots: Tensor, parts: Sequence[Tensor]
) -> None:
    slots, keys, values, *scales = (each.to(cache.keys.device) for each in (slots, *parts))
    if shape.is_dsa:
        _write_entries(cache, shape, slots, [keys, values, *scales])
        return
    write_kv_cache(chip, keys, values, cache.keys, cache.values, None, None, slots)
    if cache.token_scales is not None:
        for table, own in zip(
            cache.token_scales.permute(3, 0, 2, 1), scales[0].unbind(-1), strict=True
        ):
            store_scales(table, slots, own.contiguous())


def export_endpoint(chip: Chip, folder: str, card: int) -> None:
    """`card` is the host's own number of it."""
    if not chip.has_endpoint_files:
        raise chip.unsupported("with ascend_local_comm_res_path", "Leave it out")
    file = Path(folder, f"ub_endpoint_npu_{card}.json")
    try:
        os.environ[ENDPOINT_VARIABLE] = json.dumps(json.loads(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise StartupError(
            f"ascend_local_comm_res_path must have {file.name} for NPU {card}, in JSON: {error}"
        ) from None


class AscendKVTransfer:
    """The NPU's `DeviceKVTransfer`. `npu_id` is the host's own number of this worker's NPU."""

    def __init__(self, chip: Chip, npu_id: str) -> None:
        self._chip, self._npu_id = chip, npu_id

    def read_tokens(
        self, kv_cache: LayerKVCache, shape: KVBlockShape, slots: Tensor
    ) -> list[Tensor]:
        return read_tokens(self._chip, kv_cache, shape, slots)

    def write_tokens(
        self, kv_cache: LayerKVCache, shape: KVBlockShape, slots: Tensor, parts: Sequence[Tensor]
    ) -> None:
        write_tokens(self._chip, kv_cache, shape, slots, parts)

    def allocate_buffer(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def prepare_mooncake(self, endpoints_folder: str | None) -> str:
        if endpoints_folder:
            export_endpoint(self._chip, endpoints_folder, int(self._npu_id))
        return "ascend"
