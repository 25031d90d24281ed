"""KV transfer on Ascend: copies tokens between the NPU's KV cache and the host, for connectors.

It also configures the NPU's endpoint for Mooncake's transfer engine.
"""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import ND, NZ, Chip
from vllm_piton.devices.ascend.copies import AscendCopies
from vllm_piton.devices.ascend.dsa_cache import DsaCache, quantize_per_token
from vllm_piton.devices.ascend.kv_cache import kernel_block_size
from vllm_piton.devices.ascend.per_step import PerStep
from vllm_piton.devices.ascend.write_kv_cache import (
    has_split_rope,
    join_pairs,
    scale_indices,
    store_scales,
    write_kv_cache,
)
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache

ENDPOINT_VARIABLE = "ASCEND_LOCAL_COMM_RES"


def read_tokens(
    chip: Chip, cache: LayerKVCache, shape: KVBlockShape, slots: Tensor
) -> list[Tensor]:
    """Copy K, V and any per-token scales at `slots` to the host, without dequantizing.

    Each result is [num_tokens, num_kv_heads, size].
    """
    if shape.is_dsa:
        return _read_entries(cache, shape, slots.to(cache.keys.device))
    block_size = kernel_block_size(chip, shape)
    block_ids, inverse = (slots // block_size).unique(return_inverse=True)
    token_indices = inverse * block_size + slots % block_size
    block_ids = block_ids.to(cache.keys.device)
    if chip.cache_format == NZ:
        # No operator can index the blocks of an NZ tensor.
        nd_views = (torch_npu.npu_format_cast(view, ND) for view in cache.views)
        blocks = [view.index_select(0, block_ids).cpu().transpose(1, 2) for view in nd_views]
    else:
        blocks = [view.index_select(0, block_ids).cpu() for view in (cache.keys, cache.values)]
    if has_split_rope(cache.keys, cache.values):
        blocks[1] = join_pairs(blocks[1])
    if cache.token_scales is not None:
        # Index in storage order, or torch_npu would first copy the whole scale table.
        block_scales = cache.token_scales.permute(3, 0, 2, 1).index_select(1, block_ids)
        blocks.append(block_scales.cpu().permute(1, 3, 2, 0))
    return [
        part.reshape(len(block_ids) * block_size, shape.num_heads, -1)[token_indices]
        for part in blocks
    ]


def _read_entries(cache: LayerKVCache, shape: KVBlockShape, slots: Tensor) -> list[Tensor]:
    where = (slots // shape.block_size, slots % shape.block_size)
    head_sizes = (shape.head_size, shape.head_size_v)
    keys, values, scales = DsaCache(*cache.dsa_args).read_raw(*where, head_sizes, shape.dtype)
    parts = [keys.cpu(), values.cpu()]
    if scales is not None:
        quantized, value_scales = (
            quantize_per_token(parts[1]) if shape.head_size_v else (parts[0][:, :0], scales.cpu())
        )
        parts = [parts[0], quantized, torch.cat((scales.cpu(), value_scales), dim=1)]
    return [part[:, None] for part in parts]


def _write_entries(
    cache: LayerKVCache, shape: KVBlockShape, slots: Tensor, parts: Sequence[Tensor]
) -> None:
    keys, values, *scales = (part[:, 0] for part in parts)
    values = (values * scales[0][:, 1:]).to(shape.dtype) if scales else values
    key_scales = [part[:, :1] for part in scales]
    DsaCache(*cache.dsa_args).write(
        slots, keys, values if shape.head_size_v else None, *key_scales, per_step=PerStep()
    )


def write_tokens(
    chip: Chip, cache: LayerKVCache, shape: KVBlockShape, slots: Tensor, parts: Sequence[Tensor]
) -> None:
    """Write `parts`, as `read_tokens` returns them, to the KV cache at `slots`."""
    slots, keys, values, *scales = (x.to(cache.keys.device) for x in (slots, *parts))
    if shape.is_dsa:
        _write_entries(cache, shape, slots, [keys, values, *scales])
        return
    write_kv_cache(chip, PerStep(), keys, values, cache.keys, cache.values, None, None, slots)
    if cache.token_scales is not None:
        for table, new_scales in zip(
            cache.token_scales.permute(3, 0, 2, 1), scales[0].unbind(-1), strict=True
        ):
            store_scales(table, scale_indices(slots, *table.shape[1:]), new_scales.contiguous())


def export_endpoint(chip: Chip, folder: str, npu_id: int) -> None:
    """Set ASCEND_LOCAL_COMM_RES from the endpoint file in `folder` for a physical NPU ID."""
    if not chip.has_endpoint_files:
        raise chip.unsupported("with ascend_local_comm_res_path", "Leave it out")
    file = Path(folder, f"ub_endpoint_npu_{npu_id}.json")
    try:
        os.environ[ENDPOINT_VARIABLE] = json.dumps(json.loads(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise StartupError(
            f"ascend_local_comm_res_path must have {file.name} for NPU {npu_id}, in JSON: {error}"
        ) from None


class AscendKVTransfer:
    """The NPU's `DeviceKVTransfer`. `npu_id` returns the host's number of this worker's NPU."""

    def __init__(self, chip: Chip, copies: AscendCopies, npu_id: Callable[[], int]) -> None:
        self._chip, self._copies, self._npu_id = chip, copies, npu_id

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
            export_endpoint(self._chip, endpoints_folder, self._npu_id())
        return "ascend"
