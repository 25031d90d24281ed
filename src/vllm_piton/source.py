"""Names Piton's own code, for the caches whose content depends on it."""

from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh3_128_hexdigest


def source_files() -> list[Path]:
    """Return Piton's Python files, in a fixed order."""
    return sorted(Path(__file__).parent.rglob("*.py"))


def digest_of(files: Iterable[Path]) -> str:
    """Return one digest of the content of `files`."""
    return xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))
