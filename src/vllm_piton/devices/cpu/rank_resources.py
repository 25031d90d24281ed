"""Divides a host's cores and memory among its ranks, by NUMA node."""

from collections import Counter

from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import LocalPlacement
from vllm_piton.kv_cache.budget import MemoryInfo


class RankResources:
    """One rank's `cores`, NUMA `nodes` and share of the memory.

    Cores are assigned in the order of their NUMA nodes, so a rank spans as few nodes as it can.
    Linux puts a page on the node that first writes it, so a rank's memory follows its cores.
    """

    def __init__(self, host: Host, placement: LocalPlacement) -> None:
        self._host, self.num_workers, cores = host, placement.num_workers, host.physical_cores()
        first, end = (
            len(cores) * index // placement.num_workers
            for index in (placement.index, placement.index + 1)
        )
        self.cores = rank_cores = cores[first : max(end, first + 1)]
        self.nodes = sorted({core.node for core in rank_cores})

        memory, cores_per_node = host.container_memory(), Counter(core.node for core in cores)
        local_bytes = sum(
            (host.node_bytes(core.node) or memory.total) // cores_per_node[core.node]
            for core in rank_cores
        )
        self._total = min(local_bytes, memory.total // placement.num_workers)
        self._limit = (
            min(self._total, memory.available // placement.num_workers) + host.anonymous_bytes()
        )

    def memory(self) -> MemoryInfo:
        """Return this rank's memory, regardless of how much the other ranks have allocated yet."""
        host = self._host.memory()
        available = min(self._limit - self._host.anonymous_bytes(), host.available)
        return MemoryInfo(min(self._total, host.total), max(0, available), limit=host.limit)
