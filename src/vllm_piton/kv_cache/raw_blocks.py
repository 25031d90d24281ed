"""Zeroes and copies whole KV cache blocks, without knowing how the device lays them out."""

import math
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from vllm_piton.kv_cache.spec import LayerKVCache


class KVCachePool:
    """Owns a rank's KV cache: the backing `allocations`, and each layer's views by layer name."""

    def __init__(
        self, allocations: Sequence[Tensor], layers: Mapping[str, LayerKVCache], num_blocks: int
    ) -> None:
        self.allocations, self._num_blocks = allocations, num_blocks
        self.layers = layers

    def zero_blocks(self, block_ids: Iterable[int]) -> None:
        """Fill the given blocks with zeros, in every layer."""
        for block_id in block_ids:
            for view in self._views():
                view[block_id].zero_()

    def touch_first_blocks(self, num_bytes: int) -> None:
        """Zero about the first `num_bytes` of blocks, so that host memory has its pages."""
        size = sum(allocation.nbytes for allocation in self.allocations)
        for view in self._views():
            view[: math.ceil(self._num_blocks * num_bytes / size)].zero_()

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Copy each (source, destination) pair of block ids, in every layer."""
        for source, destination in pairs:
            for view in self._views():
                view[destination].copy_(view[source])

    def _views(self) -> Iterable[Tensor]:
        """Yield each view [num_blocks, ...] once, though several KV cache groups may share it."""
        views = (view for layer in self.layers.values() for view in layer.views)
        distinct = {(view.data_ptr(), view.nbytes): view for view in views if view.numel()}
        return (view.unflatten(0, (self._num_blocks, -1)) for view in distinct.values())
