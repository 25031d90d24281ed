"""CPU binding: pins a worker to the cores near its NPU, which launch all of its operators."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from vllm_piton.devices import VISIBLE_NPUS
from vllm_piton.devices.host import Host

# A worker has a compute thread, an operator launch thread, and several CANN threads.
_MIN_CPUS = 4


def _pci_addresses() -> list[str]:
    """Return each NPU's PCI address in the driver's ID order, which sysfs does not expose."""
    try:
        table = subprocess.run(["npu-smi", "info"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b", table.stdout.lower())


def cpus_for(index: int, host: Host, allowed: set[int]) -> list[int]:
    """Return the `allowed` CPUs for the `index`-th visible NPU, or [] if they are unknown.

    All NPUs on a NUMA node split its CPUs, visible or not, so that separate servers do not overlap.
    """
    visible = os.environ.get(VISIBLE_NPUS)
    npu_id = int(visible.split(",")[index]) if visible else index
    local_cpus = [host.cpus_near(address) for address in _pci_addresses()]
    if npu_id >= len(local_cpus):
        return []
    cpus = [cpu for cpu in local_cpus[npu_id] if cpu in allowed]
    share = len(cpus) // local_cpus.count(local_cpus[npu_id])
    position = local_cpus[:npu_id].count(local_cpus[npu_id])
    return cpus[position * share : (position + 1) * share] if share >= _MIN_CPUS else cpus


def bind_process(cpus: list[int]) -> None:
    """Set the CPU affinity of every existing thread of this process."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)
