"""Reads entries from the files of a `DiskStore`, past the page cache where that lacks them.

Filling the page cache takes longer than a fast disk takes to read, and so do fresh buffers.
"""

import io
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from vllm_piton.kv_transfer.store.disk_index import Location

# A direct read's offset, size and address are multiples of the first. A buffer is on huge pages,
# so that the disk gets few and large requests.
_ALIGNMENT, _HUGE_PAGE = 4096, 2 << 20
# A load has this many reads under way, of up to this size.
_NUM_BUFFERS, _BUFFER_BYTES = 3, 12 << 20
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
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    try:
        os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _read(file: Path, descriptor: int, offset: int, into: memoryview) -> int:
    # Runs may share their first and last page. Some builds of Python lack the flag.
    if hasattr(os, "RWF_NOWAIT") and _is_on_disk_only(descriptor, offset + len(into) // 2):
        # Some file systems refuse direct reads.
        with suppress(OSError), io.FileIO(os.open(file, os.O_DIRECT)) as direct:
            return os.preadv(direct.fileno(), [into], offset)
    return os.preadv(descriptor, [into], offset)


class PackReader:
    """Reads on any thread, into buffers that it uses again once the caller has dropped them."""

    def __init__(self, file_of: Callable[[int], Path]) -> None:
        self._file_of = file_of
        self._free: deque[np.ndarray] = deque(maxlen=_NUM_BUFFERS)

    def warm_up(self) -> None:
        """Allocate the buffers now, so that the first load does not wait for their pages."""
        for _ in range(_NUM_BUFFERS):
            self._free.append(_new_buffer(_BUFFER_BYTES))
            self._free[-1].fill(0)

    def read(self, locations: Iterable[Location]) -> dict[Location, memoryview]:
        """Return the bytes at each location, unless its pack is too short or cannot be read."""
        runs = _runs(
            sorted(x for x in locations if 0 <= x.start < x.start + x.size < _MAX_PACK_BYTES)
        )
        rest = self._take(sum(len(_aligned(run)) for run in runs))
        values: dict[Location, memoryview] = {}
        for run in runs:
            file, extent = self._file_of(run[0].pack), _aligned(run)
            data, rest = rest[: len(extent)], rest[len(extent) :]
            with suppress(OSError), file.open("rb", buffering=0) as opened:
                stop = extent.start + _read(file, opened.fileno(), extent.start, data)
                values |= {
                    x: data[x.start - extent.start :][: x.size]
                    for x in run
                    if x.start + x.size <= stop
                }
        return values

    def _take(self, size: int) -> memoryview:
        if size > _BUFFER_BYTES:
            return _new_buffer(size).data
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = _new_buffer(_BUFFER_BYTES)
        weakref.finalize(lent := buffer[:size], self._free.append, buffer)
        return lent.data
