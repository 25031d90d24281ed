"""Tells the servers of one host about memory that Linux counts as available, though it is not.

A KV cache takes its pages only as it fills, and mapped weights are page cache. A reservation is the
name of an abstract Unix socket that never listens, so it ends with its process, however that exits.
Servers see each other's if they share a network namespace.
"""

import re
import secrets
import socket
import weakref
from contextlib import suppress

import torch
from xxhash import xxh3_64_hexdigest

from vllm_piton.devices.host import Host

# The version, the cgroup, the memory's name, its size, and what makes the socket's name unique.
_RESERVATION = re.compile(r"@piton-memory-1/(\w+)/(\w+)/(\d+)/\w+$", re.MULTILINE | re.ASCII)


class Reservations:
    """One device's reservations, and its view of the others on its host."""

    def __init__(self, host: Host) -> None:
        self._host, self._cgroup = host, xxh3_64_hexdigest(host.cgroup().encode())
        self._names: weakref.WeakKeyDictionary[torch.UntypedStorage, str]
        self._names = weakref.WeakKeyDictionary()

    def add(self, memory: torch.Tensor, shared_as: str | None = None) -> None:
        """Reserve a tensor's bytes until it is freed. Those with one `shared_as` count once."""
        name = xxh3_64_hexdigest((shared_as or secrets.token_hex()).encode())
        self._names[memory.untyped_storage()] = name
        address = f"piton-memory-1/{self._cgroup}/{name}/{memory.nbytes}/{secrets.token_hex(8)}"
        with suppress(OSError):  # A sandbox may forbid abstract sockets.
            holder = socket.socket(socket.AF_UNIX)
            weakref.finalize(memory.untyped_storage(), holder.close)
            holder.bind(f"\0{address}")

    def bytes_of_others(self, same_cgroup_only: bool) -> int:
        """Return what other devices have reserved, without what they share with this one."""
        own = set(self._names.values())
        sizes = {
            name: int(size)
            for cgroup, name, size in _RESERVATION.findall(self._host.unix_sockets())
            if name not in own and (cgroup == self._cgroup or not same_cgroup_only)
        }
        return sum(sizes.values())
