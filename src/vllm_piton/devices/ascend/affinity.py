"""Keeps a worker on the cores near its card, which issue every operator that the card runs."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from vllm_piton.devices import VISIBLE_NPUS
from vllm_piton.devices.host import Host

# A worker has a thread that computes, one that issues, and some of CANN's.
_MIN_CPUS = 4


def _pci_addresses() -> list[str]:
    """Of each chip, in the order of the driver's ids. sysfs does not have that order."""
    try:
        table = subprocess.run(["npu-smi", "info"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b", table.stdout.lower())


def cpus_for(index: int, host: Host, allowed: set[int]) -> list[int]:
    """The share of the visible card `index`, or none if that cannot be told.

    All the host's cards on a NUMA node split it, so that separate servers keep apart too.
    """
    visible = os.environ.get(VISIBLE_NPUS)
    card = int(visible.split(",")[index]) if visible else index
    near = [host.cpus_near(address) for address in _pci_addresses()]
    if card >= len(near):
        return []
    cpus = [cpu for cpu in near[card] if cpu in allowed]
    share, nth = len(cpus) // near.count(near[card]), near[:card].count(near[card])
    return cpus[nth * share : (nth + 1) * share] if share >= _MIN_CPUS else cpus


def bind_process(cpus: list[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)
