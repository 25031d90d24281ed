"""Writes and reads the files of a `DiskStore`, past the page cache where that is faster.

Filling the page cache takes longer than a fast disk takes to read or write, and so do fresh
buffers. What has just been written is in the prefix cache anyway.
"""

import errno
import fcntl
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from vllm_piton.kv_transfer.store.disk_index import Location

# A direct transfer's offset, size and address are multiples of the first. A buffer is on huge
# pages, so that the disk gets few and large requests.
_ALIGNMENT, _HUGE_PAGE = 4096, 2 << 20
# A load has this many reads under way or waiting to be decrypted, of up to this size.
_NUM_BUFFERS, _BUFFER_BYTES = 6, 12 << 20
# A smaller write is quicker through the page cache, and a smaller read would waste a huge page.
_MIN_DIRECT_BYTES, _MIN_HUGE_BYTES = 256 << 10, 2 << 20
# These say nothing about a file.
_PASSING_ERRORS = errno.EMFILE, errno.ENFILE, errno.ENOMEM
# A damaged index may have any location.
_MAX_PACK_BYTES = 1 << 28


def _runs(locations: Iterable[Location]) -> list[list[Location]]:
    """Group sorted locations into runs without a gap, each of which takes one read."""
    runs: list[list[Location]] = []
    end = None
    for location in locations:
        if end != (location.pack, location.start):
            runs.append([])
        runs[-1].append(location)
        end = location.pack, location.start + location.size
    return runs


def _aligned(run: list[Location]) -> range:
    """Return the bytes of its pack that are read for a run."""
    start, stop = run[0].start, run[-1].start + run[-1].size
    return range(start - start % _ALIGNMENT, stop + -stop % _ALIGNMENT)


def _new_buffer(size: int) -> np.ndarray:
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:size]


def _is_on_disk_only(descriptor: int, offset: int) -> bool:
    """Return whether the page cache lacks a byte. Asking brings it there.

    So what is read a second time goes through the page cache, and is then found there.
    """
    # Some builds of Python lack it.
    if not hasattr(os, "RWF_NOWAIT"):
        return False
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    try:
        os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _directly(descriptor: int, transfer: Callable[[], int]) -> int:
    """Call `transfer` with the file past the page cache, or through it if that is refused."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return transfer()
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return transfer()


class PackFiles:
    """Works on any thread. Its buffers are used again once the caller has dropped them."""

    def __init__(self, file_of: Callable[[int], Path], is_on_disk: bool) -> None:
        self._file_of, self._is_on_disk = file_of, is_on_disk
        self._free: deque[np.ndarray] = deque(maxlen=_NUM_BUFFERS)

    def warm_up(self) -> None:
        """Allocate the buffers now, so that the first load does not wait for their pages."""
        for _ in range(_NUM_BUFFERS):
            self._free.append(_new_buffer(_BUFFER_BYTES))
            self._free[-1].fill(0)

    def write(self, pack: int, values: Collection[bytes]) -> None:
        """Create a pack's file, which only this user can read, or raise OSError."""
        size, opener = sum(map(len, values)), partial(os.open, mode=0o600)
        with open(self._file_of(pack), "xb", opener=opener) as file:
            if not (self._is_on_disk and size >= _MIN_DIRECT_BYTES):
                return file.writelines(values)
            data = rest = self._take(size + -size % _ALIGNMENT)
            for value in (*values, bytes(len(data) - size)):
                rest[: len(value)], rest = value, rest[len(value) :]
            while data:
                data = data[_directly(file.fileno(), partial(os.write, file.fileno(), data)) :]
            file.truncate(size)
        return None

    def read(self, locations: Iterable[Location]) -> dict[Location, memoryview]:
        """Return the bytes at each location, unless its pack is too short or cannot be read.

        Raises OSError if this process is out of memory or of file descriptors.
        """
        runs = _runs(
            sorted(x for x in locations if 0 <= x.start < x.start + x.size < _MAX_PACK_BYTES)
        )
        rest = self._take(sum(len(_aligned(run)) for run in runs))
        values, is_direct = dict[Location, memoryview](), False
        for run in runs:
            file, extent = self._file_of(run[0].pack), _aligned(run)
            data, rest = rest[: len(extent)], rest[len(extent) :]
            try:
                with file.open("rb", buffering=0) as opened:
                    # The first run decides for all. Its first and last page may be another's too.
                    if run is runs[0]:
                        is_direct = _is_on_disk_only(opened.fileno(), extent[len(extent) // 2])
                    read = partial(os.preadv, opened.fileno(), [data], extent.start)
                    stop = extent.start + (
                        _directly(opened.fileno(), read) if is_direct else read()
                    )
            except OSError as error:
                if error.errno in _PASSING_ERRORS:
                    raise
                continue
            whole = (x for x in run if x.start + x.size <= stop)
            values |= {x: data[x.start - extent.start :][: x.size] for x in whole}
        return values

    def _take(self, size: int) -> memoryview:
        if size < _MIN_HUGE_BYTES:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            return memory[-memory.ctypes.data % _ALIGNMENT :][:size].data
        if size > _BUFFER_BYTES:
            return _new_buffer(size).data
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = _new_buffer(_BUFFER_BYTES)
        weakref.finalize(lent := buffer[:size], self._free.append, buffer)
        return lent.data
