"""The cache's folder: its entries, its size limit, and the locks of the servers that share it.

A writer holds the folder's lock, and renames a finished file into place. A server holds a shared
lock on each entry that it has mapped. An entry's access time is when a server last opened it.
"""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil
from filelock import FileLock

from vllm_piton.kv_cache.budget import format_bytes

# Only files with such names are ever deleted, since the user names the folder.
_ENTRY, _PARTIAL, _DIGEST = (
    re.compile(rf"[0-9a-f]{{32}}\.{suffix}") for suffix in ("weights", "partial", "digest")
)
# A writer that is frozen must not keep other servers from starting.
_LOCK_TIMEOUT_SECONDS = 120
_MIN_FREE_BYTES = 1 << 30
_MAX_DIGESTS = 4096


class NotCachedError(Exception):
    """Weights are left out of the cache. The message is a lower-case clause that says why."""


class StoredEntry(NamedTuple):
    """An entry's file, as the folder lists it."""

    path: Path
    size: int
    last_used: float
    is_in_use: bool


def _private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_in_use(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # There is no telling for another user's file, nor on NFS.
        return isinstance(error, BlockingIOError)
    return False


def _is_in_memory(folder: Path) -> bool:
    mounts = psutil.disk_partitions(all=True)
    kinds = {Path(mount.mountpoint): mount.fstype for mount in mounts}
    path = folder.resolve()
    return next((kinds[x] for x in (path, *path.parents) if x in kinds), None) == "tmpfs"


class CacheFolder:
    """The entries under `path`. Any method may raise OSError."""

    def __init__(self, path: Path, needs_disk: bool = False) -> None:
        """With `needs_disk`, no entry is written to tmpfs, where it would take memory for good."""
        self.path, self._needs_disk = path, needs_disk

    def entry_path(self, key: str) -> Path:
        """Return where the entry of a key is, or would be."""
        return self.path / f"{key}.weights"

    def entries(self) -> list[StoredEntry]:
        """Return the entries, the least recently used first."""
        entries = []
        for path in self._files(_ENTRY):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append(StoredEntry(path, status.st_size, status.st_atime, _is_in_use(path)))
        return sorted(entries, key=lambda entry: entry.last_used)

    def open(self, key: str) -> BinaryIO:
        """Open an entry, and keep it from eviction while the file or a mapping of it is open."""
        file = self.entry_path(key).open("rb")
        with suppress(OSError):  # The folder may be read-only.
            modified = os.fstat(file.fileno()).st_mtime_ns
            os.utime(file.fileno(), ns=(time.time_ns(), modified))
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return file

    def peek(self, path: Path) -> BinaryIO:
        """Open an entry without making it the most recently used."""
        is_owner = os.geteuid() in (0, path.stat().st_uid)
        return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOATIME * is_owner), "rb")

    def add(self, key: str, size: int, max_bytes: int, write: Callable[[BinaryIO], None]) -> None:
        """Make room for an entry of `size` bytes and `write` it, unless another server just has."""
        with self._locked():
            if self.entry_path(key).exists():
                return
            self._make_room(size, max_bytes)
            partial = self.entry_path(key).with_suffix(".partial")
            try:
                with open(partial, "xb", opener=_private_opener) as file:
                    write(file)
                    file.flush()
                    # Pages that never reach the disk would be read back wrong, after the checksum.
                    os.fsync(file.fileno())
                partial.rename(self.entry_path(key))
            finally:
                partial.unlink(missing_ok=True)

    def remove(self, path: Path) -> None:
        """Delete an entry. A server that has mapped it keeps its pages."""
        path.unlink(missing_ok=True)

    def clear(self) -> None:
        """Delete all entries and remembered digests."""
        if self.path.is_dir():
            with self._locked():
                for path in (*self._files(_ENTRY), *self._files(_DIGEST)):
                    self.remove(path)

    def read_digest(self, name: str) -> bytes:
        """Return what `write_digest` has stored under a name, perhaps damaged, or else nothing."""
        with suppress(OSError):
            return (self.path / f"{name}.digest").read_bytes()
        return b""

    def write_digest(self, name: str, record: bytes) -> None:
        """Remember a checkpoint file's digest, if the folder can be written."""
        with suppress(OSError):
            self._create()
            with open(self.path / f"{name}.digest", "wb", opener=_private_opener) as file:
                file.write(record)

    def _create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)

    def _files(self, pattern: re.Pattern[str]) -> list[Path]:
        paths = self.path.iterdir() if self.path.exists() else ()
        return [path for path in paths if pattern.fullmatch(path.name) and path.is_file()]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the writers' lock, and first delete what a killed writer has left."""
        self._create()
        with FileLock(self.path / "piton.lock", _LOCK_TIMEOUT_SECONDS, mode=0o600):
            oldest_first = sorted(self._files(_DIGEST), key=lambda path: path.stat().st_mtime)
            for path in (*self._files(_PARTIAL), *oldest_first[:-_MAX_DIGESTS]):
                self.remove(path)
            yield

    def _make_room(self, size: int, max_bytes: int) -> None:
        """Evict the least recently used entries, and none if that would not be enough."""
        if self._needs_disk and _is_in_memory(self.path):
            raise NotCachedError("that folder is on tmpfs, and PITON_WEIGHT_CACHE_DIR is not set")
        entries = self.entries()
        excess, evicted = size + sum(entry.size for entry in entries) - max_bytes, []
        for entry in (x for x in entries if not x.is_in_use):
            if excess > 0:
                excess -= entry.size
                evicted.append(entry)
        if excess > 0:
            raise NotCachedError(
                f"{format_bytes(size)} do not fit within weight_cache_gib, beside the entries that "
                "are in use"
            )
        free = shutil.disk_usage(self.path).free + sum(entry.size for entry in evicted)
        if free - size < max(size, _MIN_FREE_BYTES):
            raise NotCachedError(
                f"{format_bytes(size)} would leave too little of the {format_bytes(free)} that are "
                "free on its disk"
            )
        for entry in evicted:
            self.remove(entry.path)
