"""Lets go of a mapped checkpoint's pages once they are read, so that loading has a small peak."""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, UntypedStorage

# Reading one byte may map this much of the file around it.
_FOLIO = 2 << 20
_PRESENT, _SWAPPED, _OF_FILE = (1 << bit for bit in (63, 62, 61))


def _mappings() -> list[range]:
    lines = Path("/proc/self/maps").read_text().splitlines()
    # A private, writable mapping of a file: how safetensors and torch open a checkpoint.
    spans = (line.split()[0].split("-") for line in lines if " rw-p " in line and " /" in line)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _is_unchanged(start: int, stop: int) -> bool:
    """Whether none of these pages is a private copy."""
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
            table.seek(start // mmap.PAGESIZE * 8)
            pages = np.frombuffer(table.read((stop - start) // mmap.PAGESIZE * 8), np.uint64)
    except OSError:
        return False
    return not np.any((pages & (_PRESENT | _SWAPPED) != 0) & (pages & _OF_FILE == 0))


class MappedFiles:
    def __init__(self) -> None:
        self._held_in: WeakKeyDictionary[UntypedStorage, range | None] = WeakKeyDictionary()

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor reads as its file does, and so costs no memory to keep."""
        return bool(self._mapping_of(tensor))

    def keep(self, changed: Iterable[Tensor]) -> None:
        """A change lives only in the pages."""
        for tensor in changed:
            self._held_in[tensor.untyped_storage()] = None

    def forget(self, tensor: Tensor) -> None:
        if not (tensor.is_contiguous() and (mapping := self._mapping_of(tensor))):
            return
        first, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        start, stop = first + -first % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        around = max(start - _FOLIO, mapping.start), min(stop + _FOLIO, mapping.stop)
        if _is_unchanged(*around):
            start, stop = around
        if start < stop:
            address, length = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
            ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)

    def _mapping_of(self, tensor: Tensor) -> range | None:
        if (storage := tensor.untyped_storage()) not in self._held_in:
            holding = (each for each in _mappings() if storage.data_ptr() in each)
            self._held_in[storage] = next(holding, None)
        return self._held_in[storage]
