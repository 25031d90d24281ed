"""Finds a model's packed weights in the cache, or adds them if there is room."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from vllm_piton.devices.interface.weights import WeightFiles
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.loader.weight_cache import entry
from vllm_piton.plugin.loader.weight_cache.digests import code_digest, file_digests
from vllm_piton.plugin.loader.weight_cache.entry import Contents, DamagedEntryError, EntryWriter
from vllm_piton.plugin.loader.weight_cache.folder import CacheFolder, NotCachedError


class WeightSource(NamedTuple):
    """What a model's packed weights are made from. The first two fields name the entry."""

    files: Sequence[Path]
    # The checkpoint's format, and for each weight what it holds and how it is packed.
    recipe: object
    min_bytes: int
    # For `piton cache`.
    model: str
    variant: str


class _MappedEntry:
    """An entry whose pages the model reads, and so would any write to its file reach the model."""

    def __init__(self, file: BinaryIO, content: Tensor) -> None:
        self._path, self._content = file.name, content
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._verified: tuple[int, int] | None = None

    def verify(self, num_threads: int) -> None:
        """Verify the checksum, unless the file is as it was the last time."""
        status = os.fstat(self._descriptor)
        if (version := (status.st_size, status.st_mtime_ns)) != self._verified:
            if status.st_size != len(self._content):
                raise DamagedEntryError("its size has changed")
            entry.verify_checksum(self._content, num_threads)
            self._verified = version

    def require_intact(self, num_threads: int) -> None:
        try:
            self.verify(num_threads)
        except DamagedEntryError as error:
            raise RuntimeError(
                f"{self._path} was changed while this server was using its weights: {error}. "
                "Start the server again, which rebuilds it."
            ) from None


class WeightCache:
    """One rank's use of the cache, for the target model and its drafter."""

    def __init__(
        self, folder: CacheFolder, max_bytes: int, device: WeightFiles, may_share: bool
    ) -> None:
        """Without `may_share`, an entry is read into this process's own memory."""
        self._folder, self._max_bytes = folder, max_bytes
        self._device, self._may_share = device, may_share
        self._mapped: list[_MappedEntry] = []

    def get_or_pack(self, source: WeightSource, pack: Callable[[], Contents]) -> Contents:
        """Return the cached weights of `source`, or else `pack` them and add them to the cache."""
        if not (key := self._key_of(source)):
            return pack()
        if (cached := self._load(key)) is not None:
            return cached
        packed = pack()
        if not (file := self._save(key, source, packed)):
            return packed
        # The first server shares its pages too. It frees its copy first, so as not to hold two.
        del packed
        self._device.note_packed_freed()
        try:
            with file:
                return self._read(file, key)
        except (OSError, DamagedEntryError) as error:
            raise StartupError(
                f"Piton cannot read back {file.name}, which it has just written: {error}. Check "
                "that disk, or set weight_cache_gib to 0."
            ) from None

    def require_intact(self) -> None:
        """Raise RuntimeError if another program has changed the mapped weights."""
        for mapped in self._mapped:
            mapped.require_intact(self._device.num_threads)

    def _key_of(self, source: WeightSource) -> str | None:
        try:
            if source.min_bytes > self._max_bytes:
                raise NotCachedError("they are larger than weight_cache_gib")
            digests = file_digests(source.files, self._folder, self._device.num_threads)
            code = entry.VERSION, code_digest(self._device.library), torch.__version__
        except (OSError, NotCachedError) as error:
            self._note_skipped(error)
            return None
        return xxh3_128_hexdigest(
            repr((code, self._device.layout(), digests, source.recipe)).encode()
        )

    def _load(self, key: str) -> Contents | None:
        path = self._folder.entry_path(key)
        try:
            with self._folder.open(key) as file:
                return self._read(file, key)
        except (DamagedEntryError, OSError) as error:
            with suppress(OSError):
                if path.exists():
                    logger.warning("Piton rebuilds the weight cache entry %s: %s.", path, error)
                    self._folder.remove(path)
        return None

    def _read(self, file: BinaryIO, key: str) -> Contents:
        if not (file_bytes := os.fstat(file.fileno()).st_size):
            raise DamagedEntryError("it is empty")
        content = shared = self._device.map(file, key) if self._may_share else None
        if content is not None:
            mapped = _MappedEntry(file, content)
            mapped.verify(self._device.num_threads)
            contents, how = entry.view_contents(content, key), "maps"
            self._mapped.append(mapped)
        else:
            content = self._device.read(file, entry.iter_extents(file, file_bytes))
            entry.verify_checksum(content, self._device.num_threads)
            contents, how = entry.view_contents(content, key), "reads its own copy of"
        size = format_bytes(len(content))
        logger.info("Piton %s %s of packed weights from %s.", how, size, file.name)
        if self._may_share and content is not shared:
            logger.info(
                "A mapping of that file would be on small pages or on the wrong NUMA nodes. "
                "always_share_weights accepts that."
            )
        return contents

    def _save(self, key: str, source: WeightSource, packed: Contents) -> BinaryIO | None:
        """Add an entry, and return its open file, or None if it cannot be added."""
        # A folder's name need not be UTF-8.
        model = source.model.encode(errors="backslashreplace").decode()
        writer = EntryWriter(key, model, f"{source.variant}, {self._device.label}", packed)
        try:
            self._folder.add(key, writer.size, self._max_bytes, writer.write)
            file = self._folder.open(key)
        except (OSError, NotCachedError) as error:
            self._note_skipped(error)
            return None
        logger.info("Piton has cached the packed weights for the next start.")
        return file

    def _note_skipped(self, cause: Exception) -> None:
        logger.info("Piton does not cache the packed weights in %s: %s.", self._folder.path, cause)
