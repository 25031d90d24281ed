"""The CPU's `DeviceMemory`: host memory, or one rank's share of it."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from vllm_piton.devices.cpu import activation_memory, sleep
from vllm_piton.devices.cpu.memory import map_bytes
from vllm_piton.kv_cache.budget import MemoryInfo


class CpuMemory:
    """The memory that a CPU worker may use, as `read_info` reports it."""

    def __init__(self, read_info: Callable[[], MemoryInfo], num_threads: int) -> None:
        self._read_info, self._num_threads = read_info, num_threads

    @property
    def plans_activations(self) -> bool:
        return True

    def info(self) -> MemoryInfo:
        return self._read_info()

    def allocate(self, size: int) -> torch.Tensor:
        """Return `size` zeroed bytes on huge pages, touched so that a shortage shows now."""
        memory = map_bytes(size)
        with ThreadPoolExecutor(self._num_threads) as pool:
            parts = memory.chunk(self._num_threads)
            list(pool.map(lambda part: part.numpy()[::4096].fill(0), parts))
        return memory

    def measure_peak_bytes(self, run: Callable[[int], object], num_tokens: int) -> int:
        """Estimate the peak bytes of `run(num_tokens)`, scaled up from a run of at most 32 tokens.

        The largest step itself may take minutes.
        """
        num_measured = min(num_tokens, 32)
        return activation_memory.peak_bytes(lambda: run(num_measured)) * num_tokens // num_measured

    def why_no_sleep(self) -> str | None:
        return None

    def release(self, tensors: Iterable[torch.Tensor], folder: Path | None) -> Callable[[], None]:
        return sleep.release(tensors, folder)
