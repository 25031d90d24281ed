"""The file format of one entry: the packed weights of one rank of one model.

| Bytes | Content |
|---|---|
| 16 | `PITONWTS`, the format's version and the header's size, both uint32 little-endian |
| header | JSON: `Header` |
| data | The tensors, each at a multiple of 64 bytes from the data's start, which is one of 4096 |
| 4096 | Zeros, so that a vector load at the end of a tensor stays within the file |
| 16 | The XXH3-128 of the XXH3-128 of each 8 MiB of all the above |
"""

import math
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from vllm_piton.devices.interface.weights import Extent
from vllm_piton.ops.weight import PackedPart, flatten_weight, rebuild_weight
from vllm_piton.plugin.loader.copy_on_write import borrow, bytes_of

VERSION = 1
_MAGIC, _PREAMBLE = b"PITONWTS", struct.Struct("<8sII")
_CACHE_LINE, _PAGE, _CHECKSUM_BYTES = 64, 4096, 16
# Linux gives a write huge pages if it covers them whole, so this is a multiple of their size.
_CHUNK_BYTES = 8 << 20

# For each weight of a model, its packed parts.
Contents = Sequence[Sequence[PackedPart]]


class DamagedEntryError(Exception):
    """A file is not the entry that was written under its name."""


class _StoredTensor(msgspec.Struct, array_like=True):
    dtype: str
    shape: list[int]
    offset: int


class _StoredPart(msgspec.Struct, array_like=True):
    tag: str
    tensors: list[_StoredTensor | None]
    integers: list[int]
    out_features: int


class Header(msgspec.Struct):
    """What an entry says of itself. `model` and `variant` are for `piton cache`."""

    key: str
    model: str
    variant: str
    weights: list[list[_StoredPart]]


def _rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class EntryWriter:
    """Lays out an entry, so that its `size` is known before any byte is written."""

    def __init__(self, key: str, model: str, variant: str, contents: Contents) -> None:
        self._tensors = [x for parts in contents for part in parts for x in part.weight.tensors()]
        ends = [0, *accumulate(_rounded_up(x.nbytes, _CACHE_LINE) for x in self._tensors)]
        offsets = iter(ends)

        def stored(part: PackedPart) -> _StoredPart:
            tag, tensors, integers = flatten_weight(part.weight)
            entries = [
                None if x is None else _StoredTensor(str(x.dtype), list(x.shape), next(offsets))
                for x in tensors
            ]
            return _StoredPart(tag, entries, integers, part.out_features)

        weights = [list(map(stored, parts)) for parts in contents]
        header = msgspec.json.encode(Header(key, model, variant, weights))
        head = _PREAMBLE.pack(_MAGIC, VERSION, len(header)) + header
        self._head = head.ljust(_rounded_up(len(head), _PAGE), b"\0")
        self.size = len(self._head) + ends[-1] + _PAGE + _CHECKSUM_BYTES

    def write(self, file: BinaryIO) -> None:
        """Write the whole entry to an empty file."""
        digests = []
        for chunk in self._chunks():
            digests.append(xxh3_128_digest(chunk))
            file.write(chunk)
        file.write(xxh3_128_digest(b"".join(digests)))

    def _pieces(self) -> Iterator[memoryview]:
        yield memoryview(self._head)
        for tensor in self._tensors:
            yield bytes_of(tensor.contiguous()).numpy().data
            yield memoryview(bytes(-tensor.nbytes % _CACHE_LINE))
        yield memoryview(bytes(_PAGE))

    def _chunks(self) -> Iterator[memoryview]:
        """Yield the pieces in chunks of equal size, each valid until the next is requested."""
        chunk, filled = memoryview(bytearray(_CHUNK_BYTES)), 0
        for piece in self._pieces():
            while piece:
                if filled == _CHUNK_BYTES:
                    yield chunk
                    filled = 0
                count = min(len(piece), _CHUNK_BYTES - filled)
                chunk[filled : filled + count], piece = piece[:count], piece[count:]
                filled += count
        yield chunk[:filled]


def _header_size(preamble: bytes) -> int:
    magic, version, size = _PREAMBLE.unpack(preamble.ljust(_PREAMBLE.size))
    if (magic, version) != (_MAGIC, VERSION):
        raise DamagedEntryError(f"it is not a weight cache entry of version {VERSION}")
    return size


def _parse_header(text: bytes) -> Header:
    try:
        return msgspec.json.decode(text, type=Header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise DamagedEntryError("its header cannot be read") from None


def read_header(file: BinaryIO) -> Header:
    """Read an entry's header, without verifying the checksum."""
    return _parse_header(file.read(_header_size(file.read(_PREAMBLE.size))))


def iter_extents(file: BinaryIO, size: int) -> Iterator[Extent]:
    """Yield where an entry of `size` bytes says that its tensors are. Only iterating reads it."""
    file.seek(0)
    parts = [part for weight in read_header(file).weights for part in weight]
    first = _rounded_up(file.tell(), _PAGE)
    file.seek(0)
    stored = [(x, part.out_features) for part in parts for x in part.tensors if x and x.shape]
    starts = [*(first + x.offset for x, _ in stored), size]
    for (x, n), (start, end) in zip(stored, pairwise(starts), strict=True):
        yield Extent(start, end, x.shape[0], n)


def verify_checksum(content: Tensor, num_threads: int) -> None:
    """Raise `DamagedEntryError` unless a whole entry, as uint8, has the checksum that it states."""
    body, stated = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    with ThreadPoolExecutor(num_threads) as pool:
        digests = pool.map(xxh3_128_digest, (x.numpy().data for x in body.split(_CHUNK_BYTES)))
        if xxh3_128_digest(b"".join(digests)) != stated.numpy().tobytes():
            raise DamagedEntryError("its checksum is wrong")


def view_contents(content: Tensor, key: str) -> Contents:
    """Return the weights of a verified entry, as views of its bytes."""
    end = _PREAMBLE.size + _header_size(content[: _PREAMBLE.size].numpy().tobytes())
    header = _parse_header(content[_PREAMBLE.size : end].numpy().tobytes())
    if header.key != key:
        raise DamagedEntryError("it was written under another name")
    data = content[_rounded_up(end, _PAGE) :]

    def view(stored: _StoredTensor) -> Tensor:
        dtype = getattr(torch, stored.dtype.removeprefix("torch."))
        flat = data[stored.offset :][: math.prod(stored.shape) * dtype.itemsize]
        # Code that follows a tensor by its storage must not take all of the weights for one.
        return borrow(flat.view(dtype).view(stored.shape))

    def part(stored: _StoredPart) -> PackedPart:
        tensors = [view(x) if x else None for x in stored.tensors]
        return PackedPart(rebuild_weight(stored.tag, tensors, stored.integers), stored.out_features)

    return [list(map(part, parts)) for parts in header.weights]
