"""The SQLite index of a `DiskStore`: where each entry is, and when each pack was last used.

Every operation has a connection of its own. So threads and servers share the index through
SQLite's locks, and the folder may be deleted at any time.
"""

import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

_SCHEMA = (
    "CREATE TABLE packs (id INTEGER PRIMARY KEY, size INTEGER, created REAL, used REAL)",
    # Of packs that were used together, the later one goes first: it has the end of the prefix.
    "CREATE INDEX packs_by_use ON packs (used, created DESC)",
    """CREATE TABLE entries (key BLOB PRIMARY KEY, pack INTEGER REFERENCES packs ON DELETE CASCADE,
        start INTEGER, size INTEGER) WITHOUT ROWID""",
    "CREATE INDEX entries_by_pack ON entries (pack)",
    "CREATE TABLE usage AS SELECT 0 AS size",
    "CREATE TRIGGER added AFTER INSERT ON packs BEGIN UPDATE usage SET size = size + new.size; END",
    "CREATE TRIGGER gone AFTER DELETE ON packs BEGIN UPDATE usage SET size = size - old.size; END",
    "PRAGMA user_version = 1",
)
KEY_BYTES, _LOCK_SECONDS = 24, 5
# It takes all keys in one blob, and gives one row of JSON. With a row for each key, the threads of
# a load would hand each other the GIL thousands of times.
_LOCATE = f"""
    WITH RECURSIVE asked (i) AS (
        SELECT 0 UNION ALL SELECT i + 1 FROM asked LIMIT length(?1) / {KEY_BYTES}
    )
    SELECT group_concat(printf('[%d,[%d,%d,%d]]', i, pack, start, size))
    FROM asked CROSS JOIN entries ON key = substr(?1, i * {KEY_BYTES} + 1, {KEY_BYTES})
"""
_DAMAGED = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR


class Location(NamedTuple):
    """Where an entry's bytes are in a pack."""

    pack: int
    start: int
    size: int


_ROWS = msgspec.json.Decoder(list[tuple[int, Location]])


class DiskIndex:
    """One connection to the index. Its methods raise `sqlite3.Error`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep out all other writers, and commit at the end unless the block raises."""
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def locate(self, keys: Sequence[bytes]) -> list[Location | None]:
        """Return the location of each of `keys`, or None where the index lacks it."""
        (rows,) = self._db.execute(_LOCATE, (b"".join(keys),)).fetchone()
        locations: list[Location | None] = [None] * len(keys)
        for index, location in _ROWS.decode(f"[{rows or ''}]"):
            locations[index] = location
        return locations

    def touch(self, packs: Collection[int]) -> None:
        """Mark packs as used now, unless the disk is full or read-only."""
        if packs:
            now = time.time()
            with suppress(sqlite3.OperationalError), self.transaction():
                rows = ((now, pack) for pack in packs)
                self._db.executemany("UPDATE packs SET used = ? WHERE id = ?", rows)

    def size(self) -> int:
        """Return the sum of the packs' sizes."""
        return self._db.execute("SELECT size FROM usage").fetchone()[0]

    def least_recently_used(self, size: int) -> list[int]:
        """Return the packs whose eviction would free at least `size` bytes."""
        packs = []
        query = "SELECT id, size FROM packs ORDER BY used, created DESC"
        with closing(self._db.execute(query)) as rows:
            while size > 0 and (row := rows.fetchone()):
                packs.append(row[0])
                size -= row[1]
        return packs

    def packs_between(self, first: int, last: int) -> set[int]:
        """Return the ids of the packs from `first` to `last`, both included."""
        query = "SELECT id FROM packs WHERE id BETWEEN ? AND ?"
        return {pack for (pack,) in self._db.execute(query, (first, last))}

    def add_pack(self, pack: int, size: int) -> None:
        """Count `size` bytes for a pack that is yet to be written."""
        now = time.time()
        self._db.execute("INSERT INTO packs VALUES (?, ?, ?, ?)", (pack, size, now, now))

    def add_entries(self, locations: Mapping[bytes, Location]) -> None:
        """Record a written pack's entries. Raises IntegrityError if the pack has been evicted."""
        rows = ((key, *location) for key, location in locations.items())
        self._db.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?)", rows)

    def remove_packs(self, packs: Iterable[int]) -> None:
        """Forget packs and their entries."""
        self._db.executemany("DELETE FROM packs WHERE id = ?", ((pack,) for pack in packs))


@contextmanager
def open_index(file: Path, on_new: Callable[[], None]) -> Iterator[DiskIndex]:
    """Connect to the index. `on_new` is called if it has to be created, before anyone can use it.

    An index that proves damaged is deleted, so that the next call starts a new one.
    """
    try:
        with closing(sqlite3.connect(file, _LOCK_SECONDS, isolation_level=None)) as db:
            # A power cut may then damage the index, which costs only hits. A kill cannot.
            db.execute("PRAGMA synchronous = OFF")
            db.execute("PRAGMA foreign_keys = ON")
            if not _has_schema(db):
                file.chmod(0o600)
                db.execute("PRAGMA auto_vacuum = FULL")
                with DiskIndex(db).transaction():
                    if not _has_schema(db):
                        on_new()
                        for statement in _SCHEMA:
                            db.execute(statement)
            yield DiskIndex(db)
    # SQLite has no checksums, so an altered value may come back with any type.
    except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGED:
            raise
        file.with_name(f"{file.name}-journal").unlink(missing_ok=True)
        file.unlink(missing_ok=True)
        raise sqlite3.DatabaseError("its index was damaged, so it starts again empty") from None


def _has_schema(db: sqlite3.Connection) -> bool:
    return db.execute("PRAGMA user_version").fetchone() == (1,)
