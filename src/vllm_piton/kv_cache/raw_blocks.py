"""Whole blocks of the cache, for code that must not know their layout."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from vllm_piton.kv_cache.spec import LayerKVCache


class KVCachePool:
    """The backing memory, and each layer's views of it."""

    def __init__(
        self, allocations: Sequence[Tensor], layers: Mapping[str, LayerKVCache], blocks: int
    ) -> None:
        self.allocations, self._blocks = allocations, blocks
        self.layers = layers

    def zero_blocks(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            for view in self._views():
                view[block].zero_()

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Copies each (source, target) pair of blocks."""
        for source, target in pairs:
            for view in self._views():
                view[target].copy_(view[source])

    def _views(self) -> Iterable[Tensor]:
        """Each once, though cache groups share them."""
        views = (view for layer in self.layers.values() for view in layer.views)
        distinct = {(view.data_ptr(), view.nbytes): view for view in views if view.numel()}
        return (view.unflatten(0, (self._blocks, -1)) for view in distinct.values())
