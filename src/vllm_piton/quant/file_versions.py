"""Detects whether a checkpoint's files have changed since they were read."""

from collections.abc import Iterable
from pathlib import Path

from vllm_piton.errors import StartupError


def _version(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


class FileVersions:
    """A snapshot of the sizes and modification times of some files."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._versions: dict[Path, tuple[int, int] | None] = {}
        self.add(files)

    @property
    def files(self) -> list[Path]:
        """The recorded files, in the order in which they were added."""
        return list(self._versions)

    def add(self, files: Iterable[Path]) -> None:
        """Record the current size and modification time of each file."""
        self._versions |= {file: _version(file) for file in files}

    def has_changed(self, file: Path) -> bool:
        """Return whether a recorded file has been modified or deleted since `add`."""
        return _version(file) != self._versions[file]

    def require_unchanged(self, files: Iterable[Path]) -> None:
        """Raise `StartupError` if one of these recorded files has changed since `add`."""
        if file := next(filter(self.has_changed, files), None):
            raise StartupError(
                f"{file} changed while it was being loaded. Try again once it is written."
            )
