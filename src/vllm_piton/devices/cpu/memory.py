"""Host memory on huge pages. Without them, a step that streams its weights waits on the TLB."""

import ctypes
import errno
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from vllm_piton.devices.host import Host
from vllm_piton.devices.libc import return_free_pages
from vllm_piton.kv_cache.budget import format_bytes, out_of_memory_error

HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def map_bytes(size: int) -> torch.Tensor:
    """Return `size` zeroed bytes, which take no physical memory until they are written."""
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        need = f"The engine needs another {format_bytes(size + HUGE_PAGE)}"
        raise out_of_memory_error(need, Host().memory()) from error
    with suppress(OSError):  # Linux may be built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    start = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=max(size, 1))[:size]


def lock_pages(memory: torch.Tensor) -> bool:
    """Keep Linux from evicting a mapped file's pages. Return False if `ulimit -l` forbids it."""
    # Plain `mlock` would copy every page of a private mapping.
    on_fault = 1
    address, size = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes)
    return ctypes.CDLL(None).mlock2(address, size, on_fault) == 0


def return_large_blocks() -> None:
    """Make glibc return large freed allocations to the OS, so a step holds only what it uses.

    By default glibc keeps allocations of up to 32 MiB on a heap, which small tensors then fragment
    without bound.
    """
    _keep_on_heap(4 << 20)


@contextmanager
def reusing_large_blocks() -> Iterator[None]:
    """Suspend `return_large_blocks`, so that a pass's layers share their temporaries' pages."""
    _keep_on_heap(32 << 20)
    try:
        yield
    finally:
        return_large_blocks()
        return_free_pages()


def _keep_on_heap(max_bytes: int) -> None:
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, max_bytes)
        mallopt(trim_threshold, 32 << 20)


class WeightMemory:
    """A bump allocator for packed weights, so that small tensors share huge pages."""

    _SLAB, _SMALL_SLAB = 256 << 20, 8 << 20

    def __init__(self) -> None:
        self.close_slab()

    def close_slab(self) -> None:
        """Allocate no more beside the earlier tensors, so that their memory is freed with them."""
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return a new tensor that starts on a CPU cache line."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            # A slab's unused end costs nothing, unless the address space has a limit.
            slab = self._SMALL_SLAB if Host().address_space() else self._SLAB
            self._free = map_bytes(max(size, slab))
        taken = self._free[:size]
        self._free = self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(shape)
