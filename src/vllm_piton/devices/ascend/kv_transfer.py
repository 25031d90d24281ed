"""KV transfer on Ascend: copies tokens between the NPU's KV cache and the host, for connectors.

It also configures the NPU's endpoint for Mooncake's transfer engine.
"""

import json
import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from vllm_piton.devices.ascend import transfer_tokens
from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.copies import AscendCopies
from vllm_piton.devices.ascend.transfer_copies import TransferCopies
from vllm_piton.devices.ascend.transfer_tokens import ChunkSlots
from vllm_piton.devices.interface.kv_transfer import PendingRead, StagedWrite, StateUpdate
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache

ENDPOINT_VARIABLE = "ASCEND_LOCAL_COMM_RES"
# How many KV chunks keep their indices on the NPU for the next layer. A layer of 128K tokens, at
# 4 KiB a token, has 257.
_MAX_INDEXED_CHUNKS = 320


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
        self._chip, self._npu_id, self._copies = chip, npu_id, TransferCopies()
        self._chunk_slots = lru_cache(_MAX_INDEXED_CHUNKS)(partial(ChunkSlots, copies))

    def read_tokens(
        self, kv_cache: LayerKVCache, shape: KVBlockShape, slots: Tensor, heads: slice
    ) -> PendingRead:
        parts = transfer_tokens.gather(self._chip, kv_cache, shape, self._on_npu(slots))
        download = self._copies.download([part[:, heads] for part in parts])
        return lambda: transfer_tokens.after_gather(kv_cache, shape, download())

    def stage_tokens(
        self,
        kv_cache: LayerKVCache,
        shape: KVBlockShape,
        slots: Tensor,
        heads: slice,
        parts: Sequence[Tensor],
    ) -> StagedWrite:
        def write(uploaded: list[Tensor]) -> None:
            where = self._chip, kv_cache, shape, self._on_npu(slots)
            # The operators write all KV heads, so the others are read first.
            if uploaded[0].shape[1] < shape.num_heads:
                pairs = zip(transfer_tokens.gather(*where), uploaded, strict=True)
                uploaded = [
                    torch.cat((old[:, : heads.start], new, old[:, heads.stop :]), dim=1)
                    for old, new in pairs
                ]
            transfer_tokens.scatter(*where, uploaded)

        return self._copies.stage(transfer_tokens.before_scatter(shape, parts), write)

    def read_states(self, views: Sequence[Tensor]) -> PendingRead:
        # A later step may change the states before the side stream has read them.
        return self._copies.download([view.clone() for view in views])

    def stage_states(self, updates: Sequence[StateUpdate]) -> StagedWrite:
        targets = [(view, mask is not None) for view, _, mask in updates]

        def write(uploaded: list[Tensor]) -> None:
            for view, has_mask in targets:
                values = uploaded.pop(0)
                view.copy_(torch.where(uploaded.pop(0), values, view) if has_mask else values)

        tensors = [x for _, values, mask in updates for x in (values, mask) if x is not None]
        return self._copies.stage(tensors, write)

    def attach_thread(self) -> None:
        self._copies.attach_thread()

    def allocate_buffer(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def prepare_mooncake(self, endpoints_folder: str | None) -> str:
        if endpoints_folder:
            export_endpoint(self._chip, endpoints_folder, self._npu_id())
        return "ascend"

    def _on_npu(self, slots: Tensor) -> ChunkSlots:
        return self._chunk_slots(slots.int().numpy().tobytes())
