"""Describes the cache's entries, for `piton cache`."""

from typing import NamedTuple

from vllm_piton.plugin.loader.weight_cache.entry import DamagedEntryError, read_header
from vllm_piton.plugin.loader.weight_cache.folder import CacheFolder, StoredEntry


class ListedEntry(NamedTuple):
    """An entry, with what its header says. `model` is None if the header cannot be read."""

    file: StoredEntry
    model: str | None
    variant: str

    @property
    def id(self) -> str:
        """The start of the entry's key."""
        return self.file.path.name[:12]

    @property
    def description(self) -> str:
        """The model and how it was packed, with any control character escaped."""
        text = self.variant if self.model is None else f"{self.model} ({self.variant})"
        return text if text.isprintable() else repr(text)

    def is_named(self, name: str) -> bool:
        """Return whether `name` is this entry's ID or its model."""
        is_model = self.model is not None and name.rstrip("/") == self.model.rstrip("/")
        return is_model or name == self.id


def list_entries(folder: CacheFolder) -> list[ListedEntry]:
    """Return the folder's entries, the most recently used first."""
    entries = []
    for stored in reversed(folder.entries()):
        try:
            with folder.peek(stored.path) as file:
                header = read_header(file)
            entries.append(ListedEntry(stored, header.model, header.variant))
        except (DamagedEntryError, OSError) as error:
            entries.append(ListedEntry(stored, None, f"Not usable: {error}"))
    return entries
