"""Chooses a rank's CPUs from the settings `cpu_bind` and `cpu_reserved_cores`."""

import os
import re

from vllm_piton.devices.host import Core, Host, parse_cpu_list
from vllm_piton.devices.interface.device import LocalPlacement
from vllm_piton.errors import StartupError
from vllm_piton.migration.translate import with_variable
from vllm_piton.settings import Settings

_CPU_LIST = re.compile(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", re.ASCII)


def listed_cpus(settings: Settings) -> list[set[int]]:
    """Return the CPUs that `cpu_bind` lists for each rank. "auto" and "nobind" list none."""
    if settings.cpu_bind in ("auto", "nobind"):
        return []
    parts = "".join(settings.cpu_bind.split()).split("|")
    lists = [set(parse_cpu_list(x)) if _CPU_LIST.fullmatch(x) else set() for x in parts]
    if not all(lists):
        raise StartupError(
            f"{with_variable('cpu_bind')} is {settings.cpu_bind!r}. Set it to auto, to nobind, or "
            "to each rank's CPUs, as in 0-31|32-63."
        )
    return lists


def check_num_ranks(settings: Settings, num_ranks: int) -> None:
    """Raise `StartupError` unless `cpu_bind` suits a server with `num_ranks` on this host."""
    if (count := len(lists := listed_cpus(settings))) not in (0, num_ranks):
        raise StartupError(
            f"{with_variable('cpu_bind')} lists the CPUs of {count} rank{'s' * (count > 1)}, but "
            f"this host runs {num_ranks}. Give it one list for each rank."
        )
    _require_usable(set().union(*lists))


def unreserved(cores: list[Core], settings: Settings, placement: LocalPlacement) -> list[Core]:
    """Return a rank's `cores` without its share of the reserved ones. One always remains."""
    count = (settings.cpu_reserved_cores + placement.index) // placement.num_workers
    return cores[: max(1, len(cores) - count)]


def bind(host: Host, settings: Settings, placement: LocalPlacement, share: list[Core]) -> int:
    """Bind this thread and all that it starts, and return how many compute threads should run.

    `share` is the cores that the rank gets by default.
    """
    max_threads = max(1, host.threads() // placement.num_workers)
    if lists := listed_cpus(settings):
        _require_usable(cpus := lists[placement.index % len(lists)])
        os.sched_setaffinity(0, cpus)
        return len(cpus)
    if settings.cpu_bind == "auto":
        share = unreserved(share, settings, placement)
        if placement.num_workers > 1 or settings.cpu_reserved_cores:
            os.sched_setaffinity(0, {cpu for core in share for cpu in core.cpus})
    return min(len(share), max_threads)


def _require_usable(cpus: set[int]) -> None:
    """Raise `StartupError` for a CPU that Linux would leave out of an affinity mask in silence."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus | before)
    missing = cpus - os.sched_getaffinity(0)
    os.sched_setaffinity(0, before)
    if missing:
        raise StartupError(
            f"{with_variable('cpu_bind')} lists CPU {min(missing)}, which this host or container "
            "does not have. Correct it, or set it to auto."
        )
