"""Tells the servers of one host about memory that Linux counts as available, though it is not.

A KV cache takes its pages only as it fills, and mapped weights are page cache. A reservation is the
name of an abstract Unix socket that never listens, so it ends with its process, however that exits.
Servers see each other's if they share a network namespace.
"""

import re
import secrets
import socket
from collections import Counter
from contextlib import suppress
from typing import Literal

from xxhash import xxh3_64_hexdigest

# Linux does not count locked weights as available. Their reservation says that they can be shared.
Use = Literal["kv_cache", "weights", "locked_weights"]
# After the version come the cgroup, the use, the memory's name, its size, and a random word.
_PREFIX = "piton-memory-1"
_RESERVATION = re.compile(rf"@{_PREFIX}/(\w+)/(\w+)/(\w+)/(\d+)/\w+$", re.MULTILINE | re.ASCII)


def _short(text: str) -> str:
    return xxh3_64_hexdigest(text.encode())


class Reservation:
    """Some bytes that a process of `cgroup` counts on. Those with one `shared_as` count once."""

    def __init__(self, cgroup: str, use: Use, shared_as: str | None = None) -> None:
        self._name = f"{_PREFIX}/{_short(cgroup)}/{use}/{_short(shared_as or secrets.token_hex())}"
        self._size = 0
        self._socket: socket.socket | None = None

    def set(self, size: int) -> None:
        """Reserve `size` bytes from now on, or with 0 end the reservation."""
        if size == self._size:
            return
        earlier, self._socket, self._size = self._socket, None, size
        if size:
            with suppress(OSError):  # A sandbox may forbid abstract sockets.
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.bind(f"\0{self._name}/{size}/{secrets.token_hex(4)}")
        if earlier:
            earlier.close()


def reserved_bytes(sockets: str, cgroup: str | None = None) -> Counter[str]:
    """Add up the reservations in the text of /proc/net/unix by use: all, or those of a cgroup."""
    sizes = {
        (use, name): int(size)
        for owner, use, name, size in _RESERVATION.findall(sockets)
        if cgroup is None or owner == _short(cgroup)
    }
    totals: Counter[str] = Counter()
    for (use, _), size in sizes.items():
        totals[use] += size
    return totals
