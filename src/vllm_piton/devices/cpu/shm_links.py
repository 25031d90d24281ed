"""Shared memory for the collectives of a process group whose ranks are all on one host.

Rank 0 creates a memfd, which the other ranks open through /proc. So the memory needs no room in
/dev/shm, only the same user can read it, and it is freed with the last rank, however that exits.
"""

import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import distributed
from torch.distributed import ProcessGroup

from vllm_piton.devices.cpu._native import Link
from vllm_piton.devices.host import Host

_logger = logging.getLogger("vllm.piton")


def _all_gather_object(value: Any, group: ProcessGroup) -> list[Any]:
    values = [None] * group.size()
    distributed.all_gather_object(values, value, group)
    return values


def _host_id() -> tuple[str, ...]:
    """Identify this host. Processes in other PID or network namespaces count as remote."""
    namespaces = (str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("pid", "net"))
    return Host().identity(), *namespaces


def _new_file(world_size: int, closing: ExitStack) -> str:
    file = os.memfd_create("piton-link")
    closing.callback(os.close, file)
    os.fchmod(file, 0o600)
    # Allocate now, or a lack of memory would kill a rank at its first write.
    os.posix_fallocate(file, 0, Link.file_bytes(world_size))
    return f"/proc/{os.getpid()}/fd/{file}"


def link_of(group: ProcessGroup) -> Link | None:
    """Return this rank's shared-memory link, or None if the group must use gloo.

    All ranks of the group call this together, and either all get a link or none does.
    """
    with ExitStack() as closing:
        link = path = host_id = cause = None
        try:
            host_id = _host_id()
            path = None if group.rank() else _new_file(group.size(), closing)
        except OSError as error:
            cause = str(error)
        host_ids, paths, causes = zip(
            *_all_gather_object((host_id, path, cause), group), strict=True
        )
        if not any(causes):
            if len(set(host_ids)) > 1:
                return None
            try:
                file = closing.enter_context(Path(paths[0]).open("r+b"))
                link = Link(file.fileno(), group.rank(), group.size())
            except (OSError, RuntimeError) as error:
                cause = str(error)
            causes = tuple(_all_gather_object(cause, group))
    if cause := next(filter(None, causes), None):
        _logger.warning("Ranks cannot share memory (%s), so they use gloo, which is slower.", cause)
        return None
    return link
