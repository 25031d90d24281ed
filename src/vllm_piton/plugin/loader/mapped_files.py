"""Maps a checkpoint's safetensors files, and releases their pages once they are read.

Nothing writes to these mappings (see `Placement.offer`), so a released page reads the same again.
"""

import mmap
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from vllm_piton.errors import StartupError
from vllm_piton.plugin.loader.file_versions import FileVersions
from vllm_piton.quant.checkpoint import TensorInfo

# Reading one byte may map this much of the file around it.
_FOLIO = 2 << 20
# Without it, Linux refuses a writable mapping that is larger than the memory. Python 3.13 names it.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class MappedFiles:
    """A file stays mapped only while one of its tensors is in use, or it is the last one read."""

    def __init__(self) -> None:
        self._versions = FileVersions()
        self._mappings: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()
        self._last: mmap.mmap | None = None

    def add(self, files: Iterable[Path]) -> None:
        """Note the files' sizes and times. Call it before their headers are read."""
        self._versions.add(files)

    def bytes_of(self, entry: TensorInfo) -> memoryview:
        if (mapping := self._mappings.get(entry.file)) is None:
            self._last = None
            self._require_unchanged(entry.file)
            with entry.file.open("rb") as stream:
                # Writable, since torch has no read-only tensors.
                mapping = mmap.mmap(stream.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            self._mappings[entry.file] = mapping
        self._last = mapping
        return memoryview(mapping)[entry.start : entry.end]

    def tensor(self, entry: TensorInfo) -> Tensor:
        """Return a tensor on the file's pages. One of an unknown type comes as flat bytes."""
        if entry.start == entry.end:
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        flat = torch.frombuffer(self.bytes_of(entry), dtype=entry.dtype or torch.uint8)
        return flat.view(entry.shape) if entry.dtype else flat

    def release(self, entry: TensorInfo) -> None:
        """Drop a tensor's pages from this process. They stay in the page cache."""
        if (mapping := self._mappings.get(entry.file)) is not None:
            start = max(entry.start - entry.start % mmap.PAGESIZE - _FOLIO, 0)
            mapping.madvise(mmap.MADV_DONTNEED, start, entry.end + _FOLIO - start)

    def close(self) -> None:
        """Unmap the files. Raise if one has changed, since the model may mix two versions of it."""
        self._last = None
        for file in self._versions.files:
            self._require_unchanged(file)

    def _require_unchanged(self, file: Path) -> None:
        if self._versions.has_changed(file):
            raise StartupError(
                f"{file} changed while it was being loaded. Try again once it is written."
            )
