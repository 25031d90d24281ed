"""Digests of what the packed weights are made from: the checkpoint's files, and Piton's code."""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest

import vllm_piton
from vllm_piton.plugin.loader.weight_cache.folder import CacheFolder, NotCachedError
from vllm_piton.source import digest_of, source_files

_DIGEST_BYTES = 16
# Within the coarsest file system's tick of its last change, a file may change again unnoticed.
_SETTLED_SECONDS = 2
_NUM_SAMPLES, _SAMPLE_BYTES = 64, 1024


def code_digest(library: Path) -> str:
    """Return a digest of Piton's source and kernels, so that no upgrade meets an old layout."""
    files = [*source_files(), library]
    digest = digest_of(files)
    if any(vllm_piton.IMPORTED_AT < path.stat().st_ctime <= time.time() for path in files):
        raise NotCachedError("Piton's own files have changed since this process started")
    return digest


def file_digests(files: Sequence[Path], folder: CacheFolder, num_threads: int) -> list[bytes]:
    """Return the digest of each file's whole content. `folder` remembers it for the next start."""
    with ThreadPoolExecutor(num_threads) as pool:
        return list(pool.map(partial(_file_digest, folder), files))


def _file_digest(folder: CacheFolder, path: Path) -> bytes:
    with path.open("rb") as file:
        name = _version_of(path, file)
        record = folder.read_digest(name)
        if record == _record(name, record[:_DIGEST_BYTES]):
            return record[:_DIGEST_BYTES]
        is_settled = time.time() - os.fstat(file.fileno()).st_ctime > _SETTLED_SECONDS
        algorithm: Any = xxh3_128
        digest = hashlib.file_digest(file, algorithm).digest()
    if is_settled:
        folder.write_digest(name, _record(name, digest))
    return digest


def _version_of(path: Path, file: BinaryIO) -> str:
    """Name one version of a file. No program can set the change time, but an image may fix it."""
    status = os.fstat(file.fileno())
    facts = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    offsets = (status.st_size * i // _NUM_SAMPLES for i in range(_NUM_SAMPLES))
    samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
    return xxh3_128_hexdigest(repr(facts).encode() + samples)


def _record(name: str, digest: bytes) -> bytes:
    return digest + xxh3_128_digest(name.encode() + digest)
