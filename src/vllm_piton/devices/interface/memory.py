"""How a device reports its memory, measures activations, and frees memory for sleep mode."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

import torch

from vllm_piton.kv_cache.budget import MemoryInfo


class DeviceMemory(Protocol):
    """The memory of one device: `Device.memory`."""

    # True if each graph keeps memory for its activations. Otherwise they come from an allocator
    # that all passes share, and only fixed-shape graphs keep any, in one pool.
    @property
    def plans_activations(self) -> bool: ...

    def info(self) -> MemoryInfo:
        """Return the total and the currently available bytes of this worker."""

    def measure_peak_bytes(self, run: Callable[[int], object], num_tokens: int) -> int:
        """Return the most memory that the activations of `run(num_tokens)` take at one time."""

    def why_no_sleep(self) -> str | None:
        """Return why sleep mode cannot work on this device, or None if it can."""

    def release(self, tensors: Iterable[torch.Tensor], folder: Path | None) -> Callable[[], None]:
        """Free the tensors' memory, and return a function that allocates it again, zeroed.

        With a `folder`, that function restores their content instead. The content waits in host
        memory, or in the folder if the host's memory is the device's. Views of the tensors stay
        valid, but fixed-shape graphs must be prepared again.
        """
