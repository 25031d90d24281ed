"""Lets go of a mapped checkpoint's pages once they are read, so that loading has a small peak."""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage


def _mappings() -> list[range]:
    lines = Path("/proc/self/maps").read_text().splitlines()
    # A private, writable mapping of a file: how safetensors and torch open a checkpoint.
    spans = (line.split()[0].split("-") for line in lines if " rw-p " in line and " /" in line)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


class MappedFiles:
    def __init__(self) -> None:
        self._is_mapped: WeakKeyDictionary[UntypedStorage, bool] = WeakKeyDictionary()

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor reads as its file does, and so costs no memory to keep."""
        storage = tensor.untyped_storage()
        if storage not in self._is_mapped:
            self._is_mapped[storage] = any(storage.data_ptr() in span for span in _mappings())
        return self._is_mapped[storage]

    def keep(self, changed: Iterable[Tensor]) -> None:
        """A change lives only in the pages."""
        for tensor in changed:
            self._is_mapped[tensor.untyped_storage()] = False

    def forget(self, tensor: Tensor) -> None:
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0 and tensor.is_contiguous() and self.holds(tensor):
            address, length = ctypes.c_void_p(start), ctypes.c_size_t(size)
            ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)
