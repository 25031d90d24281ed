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
        self._host, cores = host, host.physical_cores()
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
        share = (memory.available + memory.shared_weights) // placement.num_workers
        self._limit = min(self._total, share) + host.anonymous_bytes()

    def memory(self, mapped_weights: int = 0) -> MemoryInfo:
        """Return this rank's memory, regardless of how much the other ranks have allocated yet."""
        host = self._host.memory()
        share = self._limit - self._host.anonymous_bytes() - mapped_weights
        available = max(0, min(share, host.available))
        shared_weights = max(0, min(share - available, host.shared_weights))
        return MemoryInfo(
            min(self._total, host.total), available, False, host.limit, shared_weights
        )
