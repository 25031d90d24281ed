"""Whole blocks of the cache, for code that must not know their layout."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from vllm_piton.cache.pages import LayerCache


class ByteRange(NamedTuple):
    address: int
    size: int


def _dense_parts(page: Tensor) -> Iterator[ByteRange]:
    ordered = page.permute(sorted(range(page.dim()), key=page.stride, reverse=True))
    if ordered.is_contiguous():
        yield ByteRange(page.data_ptr(), page.nbytes)
    else:
        for part in ordered:
            yield from _dense_parts(part)


class CachePool:
    """The backing memory, and each layer's views of it."""

    def __init__(
        self, allocations: Sequence[Tensor], layers: Mapping[str, LayerCache], blocks: int
    ) -> None:
        self.allocations, self._blocks = allocations, blocks
        self.layers = layers

    def byte_ranges(self, block: int, layers: Iterable[str] | None = None) -> list[ByteRange]:
        """Where a block of these layers lies, or of all."""
        return [part for view in self._views(layers) for part in _dense_parts(view[block])]

    def zero(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            for view in self._views():
                view[block].zero_()

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Copies each (source, target) pair of blocks."""
        for source, target in pairs:
            for view in self._views():
                view[target].copy_(view[source])

    def _views(self, layers: Iterable[str] | None = None) -> Iterable[Tensor]:
        """Each once, though cache groups share them."""
        names = self.layers if layers is None else layers
        views = (view for name in names for view in self.layers[name].views)
        distinct = {(view.data_ptr(), view.nbytes): view for view in views if view.numel()}
        return (view.unflatten(0, (self._blocks, -1)) for view in distinct.values())
