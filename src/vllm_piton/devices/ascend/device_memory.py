"""The NPU's `DeviceMemory`, on torch_npu's caching allocator."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch_npu

from vllm_piton.devices.ascend import sleep
from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.host import Host
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import MemoryInfo
from vllm_piton.settings import Settings

_ALLOCATOR_VARIABLE = "PYTORCH_NPU_ALLOC_CONF"
# The first is the user's own choice, and the allocator refuses the others beside it.
_SEGMENT_OPTIONS = "expandable_segments", "max_split_size_mb", "garbage_collection_threshold"


def use_expandable_segments() -> None:
    """Have the allocator grow its segments, so that steps of varying size do not fragment it.

    It reads the variable once, before its first allocation.
    """
    options = os.environ.get(_ALLOCATOR_VARIABLE, "")
    if not any(name in options for name in _SEGMENT_OPTIONS):
        os.environ[_ALLOCATOR_VARIABLE] = ",".join(
            filter(None, (options, "expandable_segments:True"))
        )


@dataclass(frozen=True)
class AscendMemory:
    """The memory of one NPU, or a worker's share of the host's if the NPU has none of its own."""

    chip: Chip
    torch_device: torch.device
    settings: Settings
    host: Host
    num_local_workers: int
    plans_activations = False

    def info(self) -> MemoryInfo:
        torch_npu.npu.empty_cache()
        if self.chip.may_share_memory and not self.host.npu_ids():
            # The driver would count the host's file cache as used.
            shared, workers = self.host.memory(), self.num_local_workers
            return MemoryInfo(shared.total // workers, shared.available // workers)
        free, total = torch_npu.npu.mem_get_info(self.torch_device)
        return MemoryInfo(total, free, dedicated=True)

    def measure_peak_bytes(self, run: Callable[[int], object], num_tokens: int) -> int:
        """Return the peak bytes that `run(num_tokens)` adds, with the vendor's workspaces.

        Raise `StartupError` if it runs out of memory.
        """
        torch_npu.npu.empty_cache()
        torch_npu.npu.reset_peak_memory_stats()
        before = torch_npu.npu.memory_allocated()
        try:
            run(num_tokens)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"A step of {num_tokens} tokens does not fit in the NPU's memory beside the "
                "weights. Lower --max-num-batched-tokens, or choose a smaller model."
            ) from error
        return torch_npu.npu.max_memory_allocated() - before

    def why_no_sleep(self) -> str | None:
        if self.chip.always_nz:
            return f"the {self.chip.name} has its weights in NZ, whose memory cannot be given back"
        return "weight_nz_mode is not 0" if self.settings.weight_nz_mode else None

    def release(self, tensors: Iterable[torch.Tensor], folder: Path | None) -> Callable[[], None]:
        return sleep.release(tensors, keep=folder is not None)
