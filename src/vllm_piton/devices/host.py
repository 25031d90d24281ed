"""The host's CPU cores, NUMA nodes, memory limits and NPUs, read from /proc, /sys and cgroups."""

import os
import re
import socket
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vllm_piton.devices.reservations import reserved_bytes
from vllm_piton.kv_cache.budget import MemoryInfo

# Each limit's name, its line in /proc/self/limits, and the /proc/self/status field it bounds.
_PROCESS_LIMITS = (
    ("ulimit -v", "Max address space", "VmSize"),
    ("ulimit -d", "Max data size", "VmData"),
)
# memory.high counts as a limit: above it, Linux throttles a process with nothing to reclaim to a
# standstill.
_GROUP_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"
_STRICT_OVERCOMMIT = "2"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    """Parse a file that has a name and a number on each line."""
    lines = map(str.split, _read(path).splitlines())
    return {line[0].rstrip(":"): int(line[1]) for line in lines}


def _tightest(limits: list[MemoryInfo]) -> MemoryInfo:
    tightest, total = min(limits, key=lambda x: x.available), min(x.total for x in limits)
    return replace(tightest, total=total, available=max(0, min(total, tightest.available)))


def _without(memory: MemoryInfo, reserved: Counter[str]) -> MemoryInfo:
    available = memory.available - reserved["kv_cache"] - reserved["weights"]
    shared_weights = reserved["weights"] + reserved["locked_weights"]
    return replace(memory, available=available, shared_weights=shared_weights)


def parse_cpu_list(text: str) -> list[int]:
    """Return the logical CPUs of a list in Linux's form, such as "0-3,8"."""
    spans = (span.split("-") for span in text.split(",") if span)
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


class Core(NamedTuple):
    """A physical core: its NUMA node and its logical CPUs."""

    node: int
    cpus: list[int]


@dataclass(frozen=True)
class Host:
    """What Linux shows this process of its machine. Tests point `root` at a fake file system."""

    root: Path = Path("/")

    def identity(self) -> str:
        """Return an ID of the machine that is the same in all of its containers."""
        return _read(self.root / "proc/sys/kernel/random/boot_id") or socket.gethostname()

    def mount_namespace(self) -> tuple[str, int]:
        """Return an ID that is equal for processes that see the same files, as in one container."""
        mounts = self.root / "proc/self/ns/mnt"
        return self.identity(), mounts.stat().st_ino if mounts.exists() else 0

    def physical_cores(self) -> list[Core]:
        """Return the cores in this thread's affinity mask, sorted by NUMA node.

        SMT siblings count as one core, because a second thread adds no throughput.
        """
        cores: dict[str, Core] = {}
        for cpu in sorted(os.sched_getaffinity(0)):
            folder = self.root / f"sys/devices/system/cpu/cpu{cpu}"
            node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
            siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
            cores.setdefault(siblings, Core(node, [])).cpus.append(cpu)
        return sorted(cores.values())

    def cores(self) -> int:
        """Return the number of physical cores that this thread may run on."""
        return len(self.physical_cores())

    def node_bytes(self, node: int) -> int | None:
        """Return the total memory of a NUMA node, or None if sysfs does not report it."""
        text = _read(self.root / f"sys/devices/system/node/node{node}/meminfo")
        match = re.search(r"MemTotal:\s+(\d+)", text)
        return int(match[1]) * 1024 if match else None

    def anonymous_bytes(self) -> int:
        """Return this process's resident memory that is not backed by a file."""
        return self._status_bytes("RssAnon")

    def file_bytes(self) -> int:
        """Return the resident memory of the files that this process maps."""
        return self._status_bytes("RssFile")

    def mapped_bytes(self) -> int:
        """Return the size of this process's virtual address space, resident or not."""
        return self._status_bytes("VmSize")

    def huge_file_bytes(self, address: int) -> int:
        """Return how much of the file that is mapped at `address` is mapped in huge pages."""
        mappings = _read(self.root / "proc/self/smaps")
        match = re.search(rf"^0*{address:x}-.*?^FilePmdMapped:\s+(\d+)", mappings, re.M | re.S)
        return int(match[1]) * 1024 if match else 0

    def cgroup(self) -> str:
        """Return a text that is equal for the processes of one cgroup."""
        return _read(self.root / "proc/self/cgroup")

    def _status_bytes(self, name: str) -> int:
        match = re.search(rf"{name}:\s+(\d+)", _read(self.root / "proc/self/status"))
        return int(match[1]) * 1024 if match else 0

    def cpu_quota(self) -> float | None:
        """Return the cgroup's CPU quota in cores, or None if there is none."""
        quotas = []
        for group in self._control_groups("cpu"):
            quota, _, period = _read(group / "cpu.max").partition(" ")
            quota = quota or _read(group / "cpu.cfs_quota_us")
            if quota.isdigit():
                quotas.append(int(quota) / int(period or _read(group / "cpu.cfs_period_us")))
        return min(quotas, default=None)

    def threads(self) -> int:
        """Return the number of compute threads that the cores and the CPU quota allow."""
        # Rounded down: a process that exceeds its quota is throttled in the middle of a step.
        return max(1, min(self.cores(), int(self.cpu_quota() or self.cores())))

    def memory(self) -> MemoryInfo:
        """Return the memory available to this process under the tightest of all limits."""
        return _tightest([self.container_memory(), *filter(None, [self.address_space()])])

    def container_memory(self) -> MemoryInfo:
        """Return the memory that this container can use, and that no server has reserved."""
        sockets = _read(self.root / "proc/net/unix")
        machine = _fields(self.root / "proc/meminfo")
        physical = MemoryInfo(machine["MemTotal"] * 1024, machine["MemAvailable"] * 1024)
        limits: list[MemoryInfo] = []
        for group in self._control_groups("memory"):
            configured = {
                x: int(text) for x in _GROUP_LIMITS if (text := _read(group / x)).isdigit()
            }
            if not configured:
                continue
            used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
            stat = _fields(group / "memory.stat")
            # The page cache, such as the checkpoint just read, is reclaimed when memory is needed.
            cached = sum(
                stat.get(f"total_{name}", stat.get(name, 0))
                for name in ("active_file", "inactive_file")
            )
            limits += (
                MemoryInfo(size, size - int(used or 0) + cached, limit=f"the container's {name}")
                for name, size in configured.items()
            )
        in_cgroup = reserved_bytes(sockets, self.cgroup())
        return _tightest(
            [_without(physical, reserved_bytes(sockets)), *(_without(x, in_cgroup) for x in limits)]
        )

    def address_space(self) -> MemoryInfo | None:
        """Return how much more this process may map, or None without a ulimit or strict overcommit.

        Mapped pages count against these limits even if they are never touched.
        """
        configured, remaining = _read(self.root / "proc/self/limits"), {}
        for name, line, usage in _PROCESS_LIMITS:
            if match := re.search(rf"{line} +(\d+)", configured):
                remaining[name] = int(match[1]) - self._status_bytes(usage)
        if _read(self.root / "proc/sys/vm/overcommit_memory") == _STRICT_OVERCOMMIT:
            machine = _fields(self.root / "proc/meminfo")
            uncommitted = machine["CommitLimit"] - machine["Committed_AS"]
            remaining["vm.overcommit_memory=2"] = uncommitted * 1024
        if not remaining:
            return None
        resident = self.anonymous_bytes()
        return _tightest(
            [MemoryInfo(max(0, x) + resident, x, limit=name) for name, x in remaining.items()]
        )

    def has_huge_pages(self) -> bool:
        """Whether transparent huge pages are enabled, always or on `madvise`."""
        modes = _read(self.root / "sys/kernel/mm/transparent_hugepage/enabled")
        return "[always]" in modes or "[madvise]" in modes

    def npu_ids(self) -> list[int]:
        """Return the PCI device ID of each Ascend NPU on the host."""
        return [
            int(_read(pci_device / "device"), 16)
            for pci_device in sorted((self.root / "sys/bus/pci/devices").glob("*"))
            if _read(pci_device / "vendor") == "0x19e5"
            and _read(pci_device / "class").startswith("0x12")
        ]

    def cpus_near(self, pci_address: str) -> list[int]:
        """Return the logical CPUs that are local to the PCI device at `pci_address`."""
        folder = self.root / "sys/bus/pci/devices" / pci_address
        return parse_cpu_list(_read(folder / "local_cpulist"))

    def _control_groups(self, controller: str) -> Iterator[Path]:
        """Yield the folders of this process's cgroup and its ancestors, for cgroup v1 and v2.

        A container sees its own cgroup at the mount point, so some of the folders may not exist.
        """
        for line in self.cgroup().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            mount = self.root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = PurePosixPath(path).relative_to("/")
            yield from (mount / group for group in (relative, *relative.parents))
