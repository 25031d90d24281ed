"""Gives memory back to the system, and keeps its addresses.

The host's memory is the device's here, so content that is to be kept goes to a file.
"""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from vllm_piton.devices.cpu.memory import return_free_pages


def _whole_pages(tensors: Iterable[torch.Tensor]) -> list[range]:
    """The addresses of the pages that lie wholly within these dense tensors."""
    spans = {
        (each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors if each.is_contiguous()
    }
    pages: list[range] = []
    for start, stop in sorted(spans):
        start = max(start + -start % mmap.PAGESIZE, pages[-1].stop if pages else 0)
        pages += filter(None, [range(start, stop - stop % mmap.PAGESIZE)])
    return pages


def _bytes_at(span: range) -> memoryview:
    return memoryview((ctypes.c_byte * len(span)).from_address(span.start))


def release(tensors: Iterable[torch.Tensor], folder: Path | None) -> Callable[[], None]:
    """The content is kept in a file without a name, in `folder`."""
    held = list(tensors)
    spans, file = _whole_pages(held), None
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  # It lives until `restore`.
        file.writelines(map(_bytes_at, spans))
        # Only pages that are on the disk can leave the memory.
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for span in spans:
        address, size = ctypes.c_void_p(span.start), ctypes.c_size_t(len(span))
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
    return_free_pages()

    def restore() -> None:
        if not file:
            for tensor in held:
                tensor.zero_()
            return
        with file:
            file.seek(0)
            for span in _whole_pages(held):
                file.readinto(_bytes_at(span))

    return restore
