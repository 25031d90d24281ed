"""Sleep mode on the CPU: returns tensors' memory to the OS, and keeps their addresses.

Host memory is the device's memory here, so content that must survive goes to a file.
"""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from vllm_piton.devices.libc import return_free_pages


def _whole_pages(tensors: Iterable[torch.Tensor]) -> list[range]:
    """Return the address ranges of the OS pages that lie wholly within the contiguous tensors."""
    spans = {
        (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
        for tensor in tensors
        if tensor.is_contiguous()
    }
    pages: list[range] = []
    for start, stop in sorted(spans):
        start = max(start + -start % mmap.PAGESIZE, pages[-1].stop if pages else 0)
        pages += filter(None, [range(start, stop - stop % mmap.PAGESIZE)])
    return pages


def _bytes_at(span: range) -> memoryview:
    return memoryview((ctypes.c_byte * len(span)).from_address(span.start))


def _zero_outside_whole_pages(tensor: torch.Tensor) -> None:
    """Zero what `release` has not freed. A write to a freed page would take its memory again."""
    if not (pages := _whole_pages([tensor])):
        tensor.zero_()
        return
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    for edge in range(start, pages[0].start), range(pages[0].stop, end):
        ctypes.memset(edge.start, 0, len(edge))


def release(tensors: Iterable[torch.Tensor], folder: Path | None) -> Callable[[], None]:
    """Free the tensors' pages, and return a function that brings them back.

    With a `folder`, the content waits there in an unnamed file. Otherwise it comes back as zeros.
    """
    released = list(tensors)
    spans, file = _whole_pages(released), None
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  # It lives until `restore`.
        file.writelines(map(_bytes_at, spans))
        # The page cache can drop only pages that have reached the disk.
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for span in spans:
        address, size = ctypes.c_void_p(span.start), ctypes.c_size_t(len(span))
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
    return_free_pages()

    def restore() -> None:
        if not file:
            for tensor in released:
                _zero_outside_whole_pages(tensor)
            return
        with file:
            file.seek(0)
            for span in _whole_pages(released):
                file.readinto(_bytes_at(span))

    return restore
