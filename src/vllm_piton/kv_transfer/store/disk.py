"""A KV store in a folder, which the servers of one user on one host may share.

The entries of one `put` form a *pack*: a file that is written once, and evicted as a whole. A pack
enters the index before its file is written, and its entries after. So whenever a server is killed,
the size limit holds and no entry is half there.
"""

import os
import secrets
import shutil
import sqlite3
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, compress
from pathlib import Path

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.store.disk_index import KEY_BYTES, DiskIndex, Location, open_index
from vllm_piton.kv_transfer.store.interface import EntryName
from vllm_piton.kv_transfer.store.pack_files import PackFiles
from vllm_piton.kv_transfer.wire import Bytes

# The store's own folder within the user's. The number is the version of its layout and its index.
FOLDER_NAME = "piton-kv-v1"
# A pack's id is random. Its leading bits choose one of 64 subfolders.
_ID_BITS, _NAME_BITS = 62, 56
# What the size limit counts for a file system block, for an entry in the index, and for the
# subfolders and the empty index.
_BLOCK_BYTES, _INDEX_BYTES, _FIXED_BYTES = 4096, 160, 512 << 10
# The store leaves this much of the disk free, or this share of it if that is less.
_RESERVE_BYTES, _RESERVE_SHARE = 1 << 30, 0.05


def _key_of(name: EntryName) -> bytes:
    """Return an entry's key in the index. A segment's keys are neighbors, and so share pages."""
    return (name.prefix_hash[:8] + name.public)[:KEY_BYTES]


class DiskStore:
    """A `Store` of at most `max_bytes`, which evicts the least recently used packs."""

    def __init__(self, folder: Path, max_bytes: int, is_on_disk: bool = True) -> None:
        self._root, self._max_bytes = folder / FOLDER_NAME, max_bytes
        self.files = PackFiles(self._file, is_on_disk)

    def put(self, entries: Mapping[EntryName, bytes]) -> int:
        """Write the entries that the store lacks as one pack, and return its bytes."""
        values = {_key_of(name): value for name, value in entries.items()}
        with self._index() as index:
            for key in compress(keys := list(values), index.locate(keys)):
                del values[key]
            if not values:
                return 0
            *starts, size = accumulate(map(len, values.values()), initial=0)
            pack = self._reserve(index, size + _BLOCK_BYTES + len(values) * _INDEX_BYTES)
            locations = {
                key: Location(pack, start, len(value))
                for (key, value), start in zip(values.items(), starts, strict=True)
            }
            try:
                self.files.write(pack, values.values())
                with index.transaction():
                    index.add_entries(locations)
            except (OSError, sqlite3.Error):
                self._file(pack).unlink(missing_ok=True)
                with index.transaction():
                    index.remove_packs([pack])
                raise
        return size

    def get(self, names: Sequence[EntryName]) -> list[Bytes | None]:
        """Return what the packs have in the place of each entry, which the caller must verify."""
        with self._index() as index:
            locations = index.locate(list(map(_key_of, names)))
            values = self.files.read(filter(None, locations))
        return [location and values.get(location) for location in locations]

    def exist(self, names: Sequence[EntryName]) -> list[bool]:
        """Return whether each named entry is in the index, and count those that are as used."""
        with self._index() as index:
            locations = index.locate(list(map(_key_of, names)))
            index.touch({location.pack for location in locations if location})
        return list(map(bool, locations))

    def discard(self, names: Sequence[EntryName]) -> None:
        """Remove the whole packs of the named entries."""
        with self._index() as index, index.transaction():
            locations = index.locate(list(map(_key_of, names)))
            self._remove(index, {location.pack for location in locations if location})

    def close(self) -> None:
        """Do nothing: no file stays open between calls."""

    @contextmanager
    def _index(self) -> Iterator[DiskIndex]:
        try:
            self._claim_root()
            with open_index(self._root / "index.sqlite", self._delete_all_packs) as index:
                yield index
        except (OSError, sqlite3.Error) as error:
            raise TransferError(f"the store in {str(self._root.parent)!r} fails: {error}") from None

    def _claim_root(self) -> None:
        """Create the store's folder, or make sure that no other user can have written to it."""
        if not self._root.exists():
            self._root.mkdir(0o700, parents=True, exist_ok=True)
        status = self._root.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(f"its {FOLDER_NAME} is not a folder of this user")
        if status.st_mode & 0o077:
            self._root.chmod(status.st_mode & 0o700)

    def _file(self, pack: int) -> Path:
        return self._root / "packs" / f"{pack >> _NAME_BITS:02x}" / f"{pack:016x}"

    def _reserve(self, index: DiskIndex, size: int) -> int:
        """Evict until `size` more bytes fit the limit and the disk, and return a new pack's id."""
        pack = secrets.randbits(_ID_BITS)
        with index.transaction():
            used, disk = index.size(), shutil.disk_usage(self._root)
            reserve = min(_RESERVE_BYTES, int(_RESERVE_SHARE * disk.total))
            if size > (limit := self._max_bytes - _FIXED_BYTES):
                raise OSError("its size limit is too small")
            if size > (limit := min(limit, used + disk.free - reserve)):
                raise OSError("its file system is full")
            self._remove(index, index.least_recently_used(used + size - limit))
            self._prepare_subfolder(index, pack)
            index.add_pack(pack, size)
        return pack

    def _prepare_subfolder(self, index: DiskIndex, pack: int) -> None:
        """Create a pack's subfolder, and delete the files in it that a crash has left unindexed."""
        subfolder, first = self._file(pack).parent, pack >> _NAME_BITS << _NAME_BITS
        subfolder.parent.mkdir(0o700, exist_ok=True)
        subfolder.mkdir(0o700, exist_ok=True)
        indexed = {f"{x:016x}" for x in index.packs_between(first, first + (1 << _NAME_BITS) - 1)}
        for file in subfolder.iterdir():
            if file.name not in indexed:
                file.unlink(missing_ok=True)

    def _remove(self, index: DiskIndex, packs: Collection[int]) -> None:
        # The files go first, since the index needs free space to forget them.
        for pack in packs:
            self._file(pack).unlink(missing_ok=True)
        index.remove_packs(packs)

    def _delete_all_packs(self) -> None:
        shutil.rmtree(self._root / "packs", ignore_errors=True)
