"""The calls of the C library that Python does not wrap. This module needs no torch."""

import ctypes
import mmap


def return_free_pages() -> None:
    """Return glibc's free pages to the OS, also those between small objects that stay alive."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def count_resident_pages(address: int, size: int) -> int:
    """Return how many pages of a range have memory behind them, or 0 if it is not all mapped."""
    offset = address % mmap.PAGESIZE
    flags = ctypes.create_string_buffer(-(-(offset + size) // mmap.PAGESIZE))
    # `PyDLL` keeps the GIL, which a thread that samples many pages would wait for each time.
    library = ctypes.PyDLL(None) if size <= mmap.PAGESIZE else ctypes.CDLL(None)
    library.mincore(ctypes.c_void_p(address - offset), ctypes.c_size_t(offset + size), flags)
    return len(flags) - flags.raw.count(0)
