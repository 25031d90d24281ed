"""Measures how much of a tensor, or of this process, is in memory."""

import ctypes
import mmap
import re
from pathlib import Path

import numpy as np
from torch import Tensor

# By the name in /proc/self/status.
_PROCESS_USES = ("RssAnon", "process_private"), ("RssFile", "process_files")


def resident_bytes(tensor: Tensor) -> int:
    """Return the bytes of a contiguous tensor that have memory behind them.

    The host gives a page memory when it is first touched. A device's tensor counts in full.
    """
    if not (size := min(tensor.nbytes, tensor.untyped_storage().nbytes())) or not tensor.is_cpu:
        return size
    offset = tensor.data_ptr() % mmap.PAGESIZE
    pages = np.zeros(-(-(offset + size) // mmap.PAGESIZE), np.uint8)
    start, flags = ctypes.c_void_p(tensor.data_ptr() - offset), ctypes.c_void_p(pages.ctypes.data)
    # This fails, and leaves the flags at zero, if sleep mode has just unmapped the range.
    ctypes.CDLL(None).mincore(start, ctypes.c_size_t(offset + size), flags)
    return min(size, int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE)


def process_bytes() -> dict[str, int]:
    """Return this process's resident bytes: its own, and those of the files that it maps."""
    kib = dict(re.findall(r"^(Rss\w+):\s+(\d+) kB", Path("/proc/self/status").read_text(), re.M))
    return {use: int(kib[name]) * 1024 for name, use in _PROCESS_USES if name in kib}
