"""Shared memory between the ranks of a group, where they are all on one host.

It is an unnamed file, which the others open through /proc. So it needs no room in /dev/shm, only
its owner can read it, and it is gone with the last rank, however that ends.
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


def _gathered(value: Any, group: ProcessGroup) -> list[Any]:
    values = [None] * group.size()
    distributed.all_gather_object(values, value, group)
    return values


def _neighbourhood() -> tuple[str, ...]:
    """Processes in different namespaces are on different hosts, for all that they can tell."""
    spaces = (str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("pid", "net"))
    return Host().identity(), *spaces


def _new_file(size: int, closing: ExitStack) -> str:
    file = os.memfd_create("piton-link")
    closing.callback(os.close, file)
    os.fchmod(file, 0o600)
    # Now, or a lack of memory would end a rank at its first write.
    os.posix_fallocate(file, 0, Link.file_bytes(size))
    return f"/proc/{os.getpid()}/fd/{file}"


def link_of(group: ProcessGroup) -> Link | None:
    """All its ranks call this together, and all get a link or none does."""
    with ExitStack() as closing:
        link = path = home = cause = None
        try:
            home = _neighbourhood()
            path = None if group.rank() else _new_file(group.size(), closing)
        except OSError as error:
            cause = str(error)
        homes, paths, causes = zip(*_gathered((home, path, cause), group), strict=True)
        if not any(causes):
            if len(set(homes)) > 1:
                return None
            try:
                own = closing.enter_context(Path(paths[0]).open("r+b"))
                link = Link(own.fileno(), group.rank(), group.size())
            except (OSError, RuntimeError) as error:
                cause = str(error)
            causes = tuple(_gathered(cause, group))
    if cause := next(filter(None, causes), None):
        _logger.warning("Ranks cannot share memory (%s), so they use gloo, which is slower.", cause)
        return None
    return link
