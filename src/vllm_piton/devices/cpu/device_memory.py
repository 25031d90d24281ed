"""The CPU's `DeviceMemory`: host memory, or one rank's share of it."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from weakref import WeakSet

import torch

from vllm_piton.devices.cpu import activation_memory, sleep
from vllm_piton.devices.cpu.memory import map_bytes
from vllm_piton.devices.cpu.rank_resources import RankResources
from vllm_piton.devices.cpu.reservations import Reservations
from vllm_piton.devices.host import Host
from vllm_piton.kv_cache.budget import MemoryInfo


class CpuMemory:
    """The memory that a CPU worker may use: the host's, or with `rank` a share of it."""

    def __init__(self, host: Host, rank: RankResources | None, num_threads: int) -> None:
        self._host, self._rank, self.num_threads = host, rank, num_threads
        self._reservations = Reservations(host)
        self._mapped: WeakSet[torch.UntypedStorage] = WeakSet()

    @property
    def plans_activations(self) -> bool:
        return True

    def info(self) -> MemoryInfo:
        memory = (self._rank or self._host).memory()
        # A limit on the address space has counted them already.
        is_counted = (space := self._host.address_space()) and space.limit == memory.limit
        mapped = 0 if is_counted else sum(storage.nbytes() for storage in self._mapped)
        reserved = self._reservations.bytes_of_others(same_cgroup_only=bool(memory.limit))
        return replace(
            memory,
            available=max(0, memory.available - mapped),
            reserved=reserved // (self._rank.num_workers if self._rank else 1),
        )

    def note_mapped(self, weights: torch.Tensor, name: str) -> None:
        """Count a mapped file as used until it is freed. Linux counts it as available."""
        self._mapped.add(weights.untyped_storage())
        self._reservations.add(weights, shared_as=name)

    def reserve(self, size: int) -> torch.Tensor:
        """Return `size` zeroed bytes on huge pages, which take memory only as they are written."""
        memory = map_bytes(size)
        self._reservations.add(memory)
        return memory

    def allocate(self, size: int) -> torch.Tensor:
        """Return `size` zeroed bytes on huge pages, touched so that a shortage shows now."""
        memory = map_bytes(size)
        with ThreadPoolExecutor(self.num_threads) as pool:
            parts = memory.chunk(self.num_threads)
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
