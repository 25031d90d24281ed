"""Whole blocks of the cache, for code that must not know their layout."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from vllm_piton.cache.pages import LayerCache


class ByteRange(NamedTuple):
    offset: int
    size: int


class CachePool:
    """The backing allocation, as bytes, and each layer's views of it."""

    def __init__(self, memory: torch.Tensor, layers: Mapping[str, LayerCache]) -> None:
        self.memory = memory
        self.layers = layers

    def byte_ranges(self, block: int, layers: Iterable[str] | None = None) -> list[ByteRange]:
        """Where `memory` holds a block of these layers, or of all. Cache groups may share bytes."""
        names = self.layers if layers is None else layers
        pages = (view[block] for name in names for view in self.layers[name].views)
        ranges = (
            ByteRange(page.data_ptr() - self.memory.data_ptr(), page.nbytes) for page in pages
        )
        return list(dict.fromkeys(ranges))

    def zero(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            for page in self._pages(block):
                page.zero_()

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Copies each (source, target) pair of blocks."""
        for source, target in pairs:
            for original, page in zip(self._pages(source), self._pages(target), strict=True):
                page.copy_(original)

    def _pages(self, block: int) -> list[torch.Tensor]:
        return [self.memory[offset : offset + size] for offset, size in self.byte_ranges(block)]
