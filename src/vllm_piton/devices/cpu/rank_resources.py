"""The cores and the memory of one of several ranks on a host."""

from collections import Counter

from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import LocalPlacement
from vllm_piton.kv_cache.budget import MemoryInfo


class RankResources:
    """Cores are dealt in the order of their NUMA nodes, so a rank spans as few as it can.

    Linux gives a page to the node that first writes it, so its memory follows its cores.
    """

    def __init__(self, host: Host, placement: LocalPlacement) -> None:
        self._host, cores = host, host.physical_cores()
        first, end = (
            len(cores) * nth // placement.num_workers
            for nth in (placement.index, placement.index + 1)
        )
        own = cores[first : max(end, first + 1)]
        self.cpus = {cpu for core in own for cpu in core.cpus}
        self.nodes = sorted({core.node for core in own})
        self.threads = max(1, min(len(own), host.threads() // placement.num_workers))

        memory, sizes = host.container_memory(), Counter(core.node for core in cores)
        near = sum((host.node_bytes(each.node) or memory.total) // sizes[each.node] for each in own)
        self._total = min(near, memory.total // placement.num_workers)
        self._limit = (
            min(self._total, memory.available // placement.num_workers) + host.anonymous_bytes()
        )

    def memory(self) -> MemoryInfo:
        """It does not depend on how far the other ranks have got with taking theirs."""
        host = self._host.memory()
        left = min(self._limit - self._host.anonymous_bytes(), host.available)
        return MemoryInfo(min(self._total, host.total), max(0, left), limit=host.limit)
