"""The cores, the memory and the cards that Linux shows this process."""

import os
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vllm_piton.kv_cache.budget import MemoryInfo

# Each with its line in /proc/self/limits, and the field of /proc/self/status that it bounds.
_PROCESS_LIMITS = (
    ("ulimit -v", "Max address space", "VmSize"),
    ("ulimit -d", "Max data size", "VmData"),
)
# Above memory.high, Linux throttles a process that has nothing to give back until it stands still.
_GROUP_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"
_STRICT_OVERCOMMIT = "2"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    """A file with a name and a number on each line."""
    lines = map(str.split, _read(path).splitlines())
    return {line[0].rstrip(":"): int(line[1]) for line in lines}


def _tightest(limits: list[MemoryInfo]) -> MemoryInfo:
    least, total = min(limits, key=lambda x: x.available), min(x.total for x in limits)
    return MemoryInfo(total, max(0, min(total, least.available)), limit=least.limit)


class Core(NamedTuple):
    node: int
    cpus: list[int]


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")

    def identity(self) -> str:
        """The same in all of a machine's containers."""
        return _read(self.root / "proc/sys/kernel/random/boot_id") or socket.gethostname()

    def mount_namespace(self) -> tuple[str, int]:
        """The same for processes that see the same files: those of one container."""
        mounts = self.root / "proc/self/ns/mnt"
        return self.identity(), mounts.stat().st_ino if mounts.exists() else 0

    def physical_cores(self) -> list[Core]:
        """Those in this thread's affinity, by NUMA node. A core's second thread adds nothing."""
        cores: dict[str, Core] = {}
        for cpu in sorted(os.sched_getaffinity(0)):
            folder = self.root / f"sys/devices/system/cpu/cpu{cpu}"
            node = next((int(each.name[4:]) for each in folder.glob("node[0-9]*")), 0)
            siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
            cores.setdefault(siblings, Core(node, [])).cpus.append(cpu)
        return sorted(cores.values())

    def cores(self) -> int:
        return len(self.physical_cores())

    def node_bytes(self, node: int) -> int | None:
        text = _read(self.root / f"sys/devices/system/node/node{node}/meminfo")
        found = re.search(r"MemTotal:\s+(\d+)", text)
        return int(found[1]) * 1024 if found else None

    def anonymous_bytes(self) -> int:
        """What this process holds that no file backs."""
        return self._status_bytes("RssAnon")

    def mapped_bytes(self) -> int:
        """The address space that this process has, used or not."""
        return self._status_bytes("VmSize")

    def _status_bytes(self, name: str) -> int:
        found = re.search(rf"{name}:\s+(\d+)", _read(self.root / "proc/self/status"))
        return int(found[1]) * 1024 if found else 0

    def cpu_quota(self) -> float | None:
        """The cores' worth of time that the container may use, if that is limited."""
        quotas = []
        for group in self._control_groups("cpu"):
            quota, _, period = _read(group / "cpu.max").partition(" ")
            quota = quota or _read(group / "cpu.cfs_quota_us")
            if quota.isdigit():
                quotas.append(int(quota) / int(period or _read(group / "cpu.cfs_period_us")))
        return min(quotas, default=None)

    def threads(self) -> int:
        # Rounded down: a process that overdraws its quota is stopped in the middle of a step.
        return max(1, min(self.cores(), int(self.cpu_quota() or self.cores())))

    def memory(self) -> MemoryInfo:
        """What this process can have, under every limit."""
        return _tightest([self.container_memory(), *filter(None, [self.address_space()])])

    def container_memory(self) -> MemoryInfo:
        """What the processes of this container can have between them."""
        machine = _fields(self.root / "proc/meminfo")
        limits = [MemoryInfo(machine["MemTotal"] * 1024, machine["MemAvailable"] * 1024)]
        for group in self._control_groups("memory"):
            stated = {x: int(text) for x in _GROUP_LIMITS if (text := _read(group / x)).isdigit()}
            if not stated:
                continue
            used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
            stat = _fields(group / "memory.stat")
            # Cached files, such as the checkpoint just read, give way when memory is needed.
            cached = sum(
                stat.get(f"total_{name}", stat.get(name, 0))
                for name in ("active_file", "inactive_file")
            )
            limits += (
                MemoryInfo(size, size - int(used or 0) + cached, limit=f"the container's {name}")
                for name, size in stated.items()
            )
        return _tightest(limits)

    def address_space(self) -> MemoryInfo | None:
        """What this process can still map, or None without a limit. Unused pages count too."""
        stated, left = _read(self.root / "proc/self/limits"), {}
        for name, line, usage in _PROCESS_LIMITS:
            if found := re.search(rf"{line} +(\d+)", stated):
                left[name] = int(found[1]) - self._status_bytes(usage)
        if _read(self.root / "proc/sys/vm/overcommit_memory") == _STRICT_OVERCOMMIT:
            machine = _fields(self.root / "proc/meminfo")
            uncommitted = machine["CommitLimit"] - machine["Committed_AS"]
            left["vm.overcommit_memory=2"] = uncommitted * 1024
        if not left:
            return None
        held = self.anonymous_bytes()
        return _tightest([MemoryInfo(max(0, x) + held, x, limit=name) for name, x in left.items()])

    def has_huge_pages(self) -> bool:
        modes = _read(self.root / "sys/kernel/mm/transparent_hugepage/enabled")
        return "[always]" in modes or "[madvise]" in modes

    def npu_ids(self) -> list[int]:
        """The PCI device ids of Huawei's accelerators."""
        return [
            int(_read(card / "device"), 16)
            for card in sorted((self.root / "sys/bus/pci/devices").glob("*"))
            if _read(card / "vendor") == "0x19e5" and _read(card / "class").startswith("0x12")
        ]

    def cpus_near(self, pci_address: str) -> list[int]:
        listed = _read(self.root / "sys/bus/pci/devices" / pci_address / "local_cpulist")
        spans = (span.split("-") for span in listed.split(",") if span)
        return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]

    def _control_groups(self, controller: str) -> Iterator[Path]:
        """The folders of this process's group and of those above it, in cgroup v1 and v2.

        A container sees its own group at the mount, so some of these may not exist.
        """
        for line in _read(self.root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            mount = self.root / "sys/fs/cgroup" / (controller if controllers else "")
            own = PurePosixPath(path).relative_to("/")
            yield from (mount / group for group in (own, *own.parents))
