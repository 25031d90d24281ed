"""Tells whether a checkpoint's files are still those that were read."""

from collections.abc import Iterable
from pathlib import Path


def _version(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


class FileVersions:
    """The size and the time of last change of some files, as they were when they were added."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._versions: dict[Path, tuple[int, int] | None] = {}
        self.add(files)

    @property
    def files(self) -> list[Path]:
        return list(self._versions)

    def add(self, files: Iterable[Path]) -> None:
        self._versions |= {file: _version(file) for file in files}

    def has_changed(self, file: Path) -> bool:
        return _version(file) != self._versions[file]
