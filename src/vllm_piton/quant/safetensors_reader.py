"""Reads safetensors files through the `safetensors` library.

On top of the library, this module bounds how much of a checkpoint stays resident, detects files
that change during a load, and raises errors that name the file.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vllm_piton.errors import StartupError
from vllm_piton.quant.file_versions import FileVersions

# The way out for a file that is damaged, and for no other.
DOWNLOAD_AGAIN = "Download it again."
# The library reports a dtype by its name in the header, and keeps its own table private.
DTYPES = MappingProxyType(
    {
        "F64": torch.float64,
        "F32": torch.float32,
        "F16": torch.float16,
        "BF16": torch.bfloat16,
        "F8_E4M3": torch.float8_e4m3fn,
        "F8_E5M2": torch.float8_e5m2,
        "F8_E8M0": torch.float8_e8m0fnu,
        "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
        "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
        "C64": torch.complex64,
        "I64": torch.int64,
        "I32": torch.int32,
        "I16": torch.int16,
        "I8": torch.int8,
        "U64": torch.uint64,
        "U32": torch.uint32,
        "U16": torch.uint16,
        "U8": torch.uint8,
        "BOOL": torch.bool,
    }
)
# The library's limit.
_MAX_HEADER_BYTES = 100_000_000
_LFS_POINTER = b"version https://git-lfs"

# Enough for a layer whose tensors lie in several shards.
_MAX_OPEN_FILES = 8
# Reading one byte of a mapped file can make a whole folio of this size resident.
_FOLIO_BYTES = 2 << 20
# Files are unmapped once this much of them has been read. Mapping a file again parses its header
# again, so the limit grows with the number of tensors, which keeps the total time linear.
_MIN_RESIDENT_BYTES, _RESIDENT_BYTES_PER_TENSOR = 8 << 20, 32 << 10


class TensorInfo(NamedTuple):
    """A tensor's entry in the header of a safetensors file, or what would be a GGUF tensor's."""

    file: Path
    name: str
    dtype: torch.dtype | None  # None for the sub-byte dtypes, which no format here uses.
    shape: tuple[int, ...]
    # Byte offsets, counted from the end of the header.
    start: int
    end: int
    # For the raw blocks of a GGUF tensor: the name of its type.
    encoding: str = ""

    @property
    def nbytes(self) -> int:
        """The tensor's size in the file."""
        return self.end - self.start


def read_header(file: Path) -> dict[str, TensorInfo]:
    """Return a safetensors file's tensors by name, in file order. No tensor data is read."""
    tensors, end = {}, 0
    with _open(file, "pread") as handle:
        # The library has checked that the tensors follow each other without gaps.
        for name in handle.offset_keys():
            stored = handle.get_slice(name)
            dtype, shape = stored.get_dtype(), tuple(stored.get_shape())
            start, end = end, end + math.prod(shape) * _bits(dtype) // 8
            tensors[name] = TensorInfo(file, name, DTYPES.get(dtype), shape, start, end)
    return tensors


def tensors_from_metadata(location: Path, metadata: Mapping[str, Any]) -> dict[str, TensorInfo]:
    """Return the tensors in headers that were fetched from a hub. `location` is for messages."""
    return {
        name: TensorInfo(
            location, name, DTYPES.get(x["dtype"]), tuple(x["shape"]), *x["data_offsets"]
        )
        for name, x in metadata.items()
        if "shape" in x
    }


class SafetensorsReader:
    """Reads tensors from the files of one load. Not thread-safe.

    Pages are released only by dropping the library's mapping of a file. A tensor keeps its mapping
    alive, so a release never invalidates a tensor and never touches any other memory.
    """

    def __init__(self, max_mapped_file_bytes: float = math.inf) -> None:
        """Files larger than `max_mapped_file_bytes` are read with `pread` instead of mapped."""
        self._max_mapped_file_bytes = max_mapped_file_bytes
        self._versions = FileVersions()
        self._unmappable: set[Path] = set()
        self._num_tensors: dict[Path, int] = {}
        # By file and back end, the oldest first.
        self._handles: dict[tuple[Path, str], Any] = {}
        self._resident_folios: set[tuple[Path, int]] = set()
        # The tensors that were viewed through the open mappings.
        self._viewed: set[tuple[Path, str]] = set()
        self._recent_copies: dict[TensorInfo, Tensor] = {}

    def add(self, file: Path) -> dict[str, TensorInfo]:
        """Register a file for reading, and return its tensors by name."""
        self._versions.add([file])
        tensors = read_header(file)
        self._num_tensors[file] = len(tensors)
        if file.stat().st_size > self._max_mapped_file_bytes:
            self._unmappable.add(file)
        return tensors

    def can_map(self, files: Iterable[Path]) -> bool:
        """Return whether all of the registered `files` are small enough to be mapped."""
        return self._unmappable.isdisjoint(files)

    def copy(self, info: TensorInfo) -> Tensor:
        """Read a tensor into new memory, which the caller owns."""
        return self._get_tensor(info, "pread")

    def copy_entry(self, info: TensorInfo, index: int) -> Tensor:
        """Read `tensor[index]` into new memory, without reading the rest of the tensor."""
        return self._get_tensor(info, "pread", index)

    def view(self, info: TensorInfo) -> Tensor:
        """Return a tensor that must not be written to. Call `release` after reading its values.

        The tensor is contiguous and starts its storage. It is zero-copy if the file can be mapped.
        """
        if info.file not in self._unmappable:
            self._viewed.add((info.file, info.name))
            return self._get_tensor(info, "mmap")
        if info not in self._recent_copies:
            # Stacked MoE weights are viewed once per expert, with gate and up taking turns.
            self._recent_copies = dict(list(self._recent_copies.items())[-1:])
            self._recent_copies[info] = self.copy(info)
        return self._recent_copies[info]

    def release(self, info: TensorInfo) -> None:
        """Note that a view has been read, and unmap the files if enough of them is resident."""
        if (info.file, info.name) not in self._viewed:
            return
        folios = range(info.start // _FOLIO_BYTES, info.end // _FOLIO_BYTES + 1)
        self._resident_folios.update((info.file, folio) for folio in folios)
        limit = max(_MIN_RESIDENT_BYTES, self._num_tensors[info.file] * _RESIDENT_BYTES_PER_TENSOR)
        if len(self._resident_folios) * _FOLIO_BYTES > limit:
            self._handles = {key: x for key, x in self._handles.items() if key[1] != "mmap"}
            self._resident_folios, self._viewed = set(), set()

    def close(self) -> None:
        """Close the files. Raise if one has changed, since the model may mix two versions of it.

        A later read opens its file again.
        """
        self._handles, self._recent_copies = {}, {}
        self._resident_folios, self._viewed = set(), set()
        self._versions.require_unchanged(self._versions.files)

    def _get_tensor(self, info: TensorInfo, backend: str, index: int | None = None) -> Tensor:
        key = info.file, backend
        if key not in self._handles:
            self._versions.require_unchanged([info.file])
            if len(self._handles) == _MAX_OPEN_FILES:
                del self._handles[next(iter(self._handles))]
            self._handles[key] = _open(*key)
        try:
            handle = self._handles[key]
            return (
                handle.get_tensor(info.name)
                if index is None
                else handle.get_slice(info.name)[index]
            )
        # torch raises the last two for a shape that it cannot represent.
        except (SafetensorError, RuntimeError, TypeError) as error:
            self._versions.require_unchanged([info.file])
            raise StartupError(
                f"In {info.file}, the tensor {info.name} cannot be read: {error}. {DOWNLOAD_AGAIN}"
            ) from error


def _bits(dtype: str) -> int:
    return 8 * DTYPES[dtype].itemsize if dtype in DTYPES else int(re.findall(r"\d+", dtype)[0])


def _open(file: Path, backend: str) -> Any:
    try:
        return safe_open(file, "pt", backend=backend)
    except SafetensorError as error:
        raise StartupError(_explain_refusal(file, error)) from None
    except MemoryError as error:
        # Even with pread, the library maps the whole file while it parses the header.
        raise StartupError(
            f"Opening {file} takes {file.stat().st_size / 2**30:.2f} GiB of address space, which "
            "this process does not have. Raise ulimit -v, or choose a smaller model."
        ) from error


def refuse_lfs_pointer(file: Path, first_bytes: bytes) -> None:
    """Raise `StartupError` if a file that begins with these bytes is Git LFS's placeholder."""
    if first_bytes.startswith(_LFS_POINTER):
        raise StartupError(
            f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
        )


def _explain_refusal(file: Path, error: SafetensorError) -> str:
    """Diagnose a file that the library has refused. Its errors name neither file nor tensor."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        first_bytes = stream.read(len(_LFS_POINTER))
        refuse_lfs_pointer(file, first_bytes)
        data_start = 8 + int.from_bytes(first_bytes[:8], "little")
        if data_start > min(size, _MAX_HEADER_BYTES):
            return (
                f"{file} is cut short within its header, or is no safetensors file (it has "
                f"{size} bytes). Download it again."
            )
        stream.seek(8)
        header = stream.read(data_start - 8)
    with suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
        entries = (item for item in json.loads(header).items() if item[0] != "__metadata__")
        ends = ((data_start + entry["data_offsets"][1], name) for name, entry in entries)
        end, name = min(pair for pair in ends if pair[0] > size)
        return (
            f"{file} is cut short: it has {size} bytes, but the tensor {name} ends at byte {end}. "
            "Download it again."
        )
    return f"The header of {file} is damaged: {error}. {DOWNLOAD_AGAIN}"
