"""Measures how much of a tensor, or of this process, is in memory."""

import mmap

from torch import Tensor

from vllm_piton.devices.host import Host
from vllm_piton.devices.libc import count_resident_pages


def resident_bytes(tensor: Tensor) -> int:
    """Return the bytes of a contiguous tensor that have memory behind them.

    The host gives a page memory when it is first touched. A device's tensor counts in full.
    """
    if not (size := min(tensor.nbytes, tensor.untyped_storage().nbytes())) or not tensor.is_cpu:
        return size
    return min(size, count_resident_pages(tensor.data_ptr(), size) * mmap.PAGESIZE)


def process_bytes() -> dict[str, int]:
    """Return this process's resident bytes: its own, and those of the files that it maps."""
    return {"process_private": Host().anonymous_bytes(), "process_files": Host().file_bytes()}
