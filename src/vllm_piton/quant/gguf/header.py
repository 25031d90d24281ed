"""Parses the header of one GGUF file: its metadata, and its table of tensors.

`gguf.GGUFReader` believes any count that a header states, and takes 9 s and 600 MB for Qwen2's
vocabulary, which each of a server's processes would pay. The types and their sizes are `gguf`'s.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from vllm_piton.errors import StartupError
from vllm_piton.quant.safetensors_reader import DOWNLOAD_AGAIN, refuse_lfs_pointer

MAGIC = b"GGUF"
_VERSIONS = 2, 3
# Far above those of any published file.
_MAX_HEADER_BYTES, _MAX_ENTRIES, _MAX_ARRAY_LENGTH, _MAX_DIMENSIONS = 128 << 20, 1 << 16, 1 << 21, 4
# The `struct` code of each type of number.
_CODES = MappingProxyType(dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True)))
_LENGTH = struct.Struct("<Q")


class StoredTensor(NamedTuple):
    """A tensor of a GGUF file. `shape` is in torch's order, and `offset` counts from byte 0."""

    file: Path
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int

    @property
    def row_bytes(self) -> int:
        """The size of one run along the last dimension."""
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def nbytes(self) -> int:
        """The tensor's size in the file."""
        return math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    """The result of `read_header`. `size` is the header's, in bytes."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    size: int


class _CutShortError(StartupError):
    """The file ends within its header."""


def read_header(file: Path, with_vocabulary: bool = False) -> Header:
    """Parse a header, and check that the file holds all of its tensors.

    Without `with_vocabulary`, each of the tokenizer's arrays is only a `range` of its length.
    """
    with _mapped(file) as content:
        header, size = _Parser(file, content, with_vocabulary).header(), len(content)
    if cut := [x for x in header.tensors.values() if x.offset + x.nbytes > size]:
        first = min(cut, key=lambda x: x.offset)
        raise StartupError(
            f"{file} is cut short: it has {size} bytes, but the tensor {first.name!r} ends at "
            f"byte {first.offset + first.nbytes}. {DOWNLOAD_AGAIN}"
        )
    return header


def has_whole_header(file: Path) -> bool:
    """Return whether the start of a file that is being downloaded has all of the header."""
    try:
        with _mapped(file) as content:
            _Parser(file, content, with_vocabulary=False).header()
    except _CutShortError:
        return False
    return True


@contextmanager
def _mapped(file: Path) -> Iterator[mmap.mmap | bytes]:
    try:
        with file.open("rb") as stream:
            if not stream.read(1):
                yield b""
                return
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                yield content
    except OSError as error:
        raise StartupError(f"{file} cannot be read: {error.strerror}.") from None


class _Parser:
    def __init__(self, file: Path, content: mmap.mmap | bytes, with_vocabulary: bool) -> None:
        self._file, self._content, self._with_vocabulary = file, content, with_vocabulary
        self._at = 0

    def header(self) -> Header:
        self._check_version()
        num_tensors, num_keys = (self._count(_MAX_ENTRIES, x) for x in ("tensors", "keys"))
        metadata = {}
        for _ in range(num_keys):
            key = self._string()
            metadata[key] = self._value(key, self._number("I"))
        entries = [self._tensor() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 8 or alignment.bit_count() != 1:
            raise self._damaged("its alignment is no power of two from 8 on")
        if any(x.offset % alignment for x in entries):
            raise self._damaged("a tensor is not aligned")
        start = self._at + -self._at % alignment
        tensors = {x.name: x._replace(offset=start + x.offset) for x in entries}
        if len(tensors) < len(entries):
            raise self._damaged("two tensors have one name")
        return Header(metadata, tensors, self._at)

    def _check_version(self) -> None:
        refuse_lfs_pointer(self._file, self._content[:64])
        if self._take(len(MAGIC)) != MAGIC:
            raise StartupError(f"{self._file} is no GGUF file: it lacks the mark. {DOWNLOAD_AGAIN}")
        if (version := self._number("I")) not in _VERSIONS:
            kind = f"of version {version}" if version & 0xFFFF else "for big-endian machines"
            raise StartupError(
                f"{self._file} is a GGUF file {kind}. Piton reads little-endian files of versions "
                "2 and 3. Convert the model again."
            )

    def _damaged(self, cause: str) -> StartupError:
        return StartupError(f"The header of {self._file} is damaged: {cause}. {DOWNLOAD_AGAIN}")

    def _skip(self, size: int) -> None:
        self._at += size
        if self._at > _MAX_HEADER_BYTES:
            raise self._damaged(f"it would be over {_MAX_HEADER_BYTES >> 20} MiB long")
        if self._at > len(self._content):
            raise _CutShortError(
                f"{self._file} is cut short within its header: it has {len(self._content)} bytes. "
                f"{DOWNLOAD_AGAIN}"
            )

    def _take(self, size: int) -> bytes:
        self._skip(size)
        return self._content[self._at - size : self._at]

    def _numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code))))

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _count(self, limit: int, things: str, code: str = "Q") -> int:
        if (count := self._number(code)) > limit:
            raise self._damaged(f"it states {count} {things}, and the limit is {limit}")
        return count

    def _string(self) -> str:
        return self._take(*_LENGTH.unpack(self._take(_LENGTH.size))).decode(errors="replace")

    def _code(self, key: str, kind: int) -> str:
        if kind not in _CODES:
            raise self._damaged(f"the key {key[:100]!r} has a value of the unknown type {kind}")
        return _CODES[kind]

    def _value(self, key: str, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._number(self._code(key, kind))
        kind, count = self._number("I"), self._count(_MAX_ARRAY_LENGTH, f"items in {key[:100]!r}")
        if key.startswith("tokenizer.") and not self._with_vocabulary:
            self._skip_array(key, kind, count)
            return range(count)
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        return self._numbers(self._code(key, kind), count)

    def _skip_array(self, key: str, kind: int, count: int) -> None:
        if kind != GGUFValueType.STRING:
            self._skip(count * struct.calcsize(self._code(key, kind)))
            return
        for _ in range(count):
            self._skip(*_LENGTH.unpack(self._take(_LENGTH.size)))

    def _tensor(self) -> StoredTensor:
        name = self._string()[:200]
        shape = self._numbers("Q", self._count(_MAX_DIMENSIONS, "dimensions", "I"))[::-1] or [1]
        if (kind := self._number("I")) not in GGML_QUANT_SIZES:
            raise StartupError(
                f"In {self._file}, the tensor {name!r} has the type {kind}, which the installed "
                "gguf package does not know. Choose a file in another type, such as Q4_K_M."
            )
        type = GGMLQuantizationType(kind)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[type][0]:
            raise self._damaged(f"the {type.name} tensor {name!r} cannot have the shape {shape}")
        return StoredTensor(self._file, name, type, tuple(shape), self._number("Q"))
