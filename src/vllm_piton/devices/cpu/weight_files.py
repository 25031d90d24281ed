"""The CPU's `WeightFiles`: packed weights as shared page cache, or as a private copy of a file.

Decoding streams the weights, and so needs huge pages. The page cache has them only where the file
system has large folios, as XFS has since Linux 5.18 and ext4 since 6.16.
"""

import mmap
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch

from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.device_memory import CpuMemory
from vllm_piton.devices.cpu.memory import HUGE_PAGE, WeightMemory, map_bytes
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.weights import Extent

# A file counts as being on huge pages if this share of it is. Free memory may be fragmented.
_MIN_HUGE_SHARE = 0.9
_READ_BYTES = 32 << 20


def _map_shared(file: BinaryIO, needs_huge_pages: bool) -> torch.Tensor | None:
    """Map a file copy-on-write, as uint8. Return None if that fails, or gives no huge pages."""
    try:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError:
        return None
    with suppress(OSError):  # Linux may be built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    content = torch.frombuffer(mapping, dtype=torch.uint8)

    def is_huge(size: int, reread: bool) -> bool:
        if reread:
            mapping.madvise(mmap.MADV_DONTNEED)
            os.posix_fadvise(file.fileno(), 0, size, os.POSIX_FADV_DONTNEED)
        content[:size:HUGE_PAGE].sum()
        return Host().huge_file_bytes(content.data_ptr()) >= _MIN_HUGE_SHARE * size

    size = len(content) // HUGE_PAGE * HUGE_PAGE
    if not needs_huge_pages or is_huge(size, reread=False):
        return content
    # A backup, say, has read the file into small pages. One page shows whether reading again helps.
    return content if is_huge(HUGE_PAGE, reread=True) and is_huge(size, reread=True) else None


class CpuWeightFiles:
    """Maps or reads the weight cache's entries. `packed_memory` is for the weights that it caches.

    `label` must name the instruction set and whatever else changes how weights are packed. With
    `always_share`, a file is mapped even on small pages, and wherever Linux has put those.
    """

    library = Path(_native.__file__)

    def __init__(self, memory: CpuMemory, label: str, always_share: bool) -> None:
        self._host, self._memory, self._always_share = Host(), memory, always_share
        self.num_threads, self.label = memory.num_threads, label
        self.packed_memory = WeightMemory()

    def layout(self) -> str:
        # Replicas on different NUMA nodes get a copy each, so that none reads another's memory.
        nodes = sorted({core.node for core in self._host.physical_cores()})
        return f"{self.label}, NUMA nodes {nodes}"

    def map(self, file: BinaryIO, key: str) -> torch.Tensor | None:
        if self._memory.numa.nodes and not self._always_share:
            return None
        content = _map_shared(file, self._host.has_huge_pages() and not self._always_share)
        if content is not None:
            self._memory.keep_mapped(content, key)
        return content

    def read(self, file: BinaryIO, extents: Iterable[Extent] = ()) -> torch.Tensor:
        content = map_bytes(os.fstat(file.fileno()).st_size)
        for start, end, length, out_features in extents if self._memory.numa.nodes else ():
            # The checksum is verified later, so these may be any numbers.
            span = range(len(content))[start:end]
            placed = content[span.start : span.stop]
            num_panels = max(-(-out_features // _native.PANEL), 1)
            num_matrices = min(length // num_panels, len(placed) // mmap.PAGESIZE)
            self._memory.numa.place(placed, max(num_matrices, 1))

        def read(start: int) -> None:
            os.preadv(file.fileno(), [content[start : start + _READ_BYTES].numpy().data], start)

        with ThreadPoolExecutor(self.num_threads) as pool:
            list(pool.map(read, range(0, len(content), _READ_BYTES)))
        return content

    def note_packed_freed(self) -> None:
        self.packed_memory.close_slab()
