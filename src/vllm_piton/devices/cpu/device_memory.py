"""The CPU's `DeviceMemory`: host memory, or one rank's share of it."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet, finalize

import torch

from vllm_piton.devices.cpu import activation_memory, sleep
from vllm_piton.devices.cpu.kv_reservation import KVReservation
from vllm_piton.devices.cpu.memory import lock_pages, map_bytes
from vllm_piton.devices.cpu.numa import NumaLayout
from vllm_piton.devices.cpu.rank_resources import RankResources
from vllm_piton.devices.host import Host
from vllm_piton.devices.reservations import Reservation, Use
from vllm_piton.kv_cache.budget import MemoryInfo

_logger = logging.getLogger("vllm.piton")


class CpuMemory:
    """The memory that a CPU worker may use: the host's, or with `rank` a share of it."""

    def __init__(
        self,
        host: Host,
        rank: RankResources | None,
        num_threads: int,
        numa: NumaLayout | None = None,
    ) -> None:
        self.numa = numa or NumaLayout()
        self._host, self._rank, self.num_threads = host, rank, num_threads
        self._kv_caches: WeakKeyDictionary[torch.UntypedStorage, KVReservation] = (
            WeakKeyDictionary()
        )
        self._mapped: WeakSet[torch.UntypedStorage] = WeakSet()

    @property
    def plans_activations(self) -> bool:
        return True

    def info(self) -> MemoryInfo:
        if not self._rank:
            return self._host.memory()
        return self._rank.memory(sum(storage.nbytes() for storage in self._mapped))

    def keep_mapped(self, weights: torch.Tensor, name: str) -> None:
        """Count a mapped file as used until it is freed, and lock it in memory if allowed."""
        self._mapped.add(weights.untyped_storage())
        use: Use = "locked_weights" if lock_pages(weights) else "weights"
        if use == "weights":
            _logger.info(
                "Piton may not lock the mapped weights, so Linux can evict them when memory is "
                "short. `ulimit -l unlimited` allows it."
            )
        reservation = Reservation(self._host.cgroup(), use, shared_as=name)
        reservation.set(weights.nbytes)
        finalize(weights.untyped_storage(), reservation.set, 0)

    def reserve(self, size: int) -> torch.Tensor:
        """Return `size` zeroed bytes on huge pages, which take memory only as they are written."""
        memory, reservation = map_bytes(size), Reservation(self._host.cgroup(), "kv_cache")
        self._kv_caches[memory.untyped_storage()] = KVReservation(memory, reservation)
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
        released = list(tensors)
        restore_pages = sleep.release(released, folder)
        kv_caches = [
            x for tensor in released if (x := self._kv_caches.get(tensor.untyped_storage()))
        ]
        for kv_cache in kv_caches:
            kv_cache.set_asleep(True)

        def restore() -> None:
            for tensor in released if folder else ():
                self.numa.place_again(tensor)
            restore_pages()
            for kv_cache in kv_caches:
                kv_cache.set_asleep(False)

        return restore
