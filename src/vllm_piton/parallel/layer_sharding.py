"""Layer sharding: one rank stores a layer's weight, and broadcasts it one layer ahead of use."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.parallel.group import Group

_ALIGNMENT = 512


class StreamedLayer(NamedTuple):
    """One decoder layer's share of a `WeightStream`. `layer` is its index in the model."""

    layer: int
    # The projection's packed weights. Only the `data` of each is large enough to shard.
    weights: list[ops.PackedWeight]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _aligned_nbytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


class WeightStream:
    """One projection of all layers, with layer i stored on rank i % size of `group`.

    The weights that other ranks store alternate between two receive buffers.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._layers: list[StreamedLayer] = []

    def add(self, layer: int, weights: list[ops.PackedWeight]) -> None:
        """Register a layer just after packing, and free its weights if another rank stores them.

        Layers must be added in order. `weights` is modified in place.
        """
        if layer % self._group.size != self._group.rank:
            weights[:] = (
                replace(weight, data=weight.data.to("meta")).map_tensors(torch.clone)
                for weight in weights
            )
        self._layers.append(StreamedLayer(layer, weights))

    def allocate(self) -> None:
        """Allocate the two receive buffers, and point the other ranks' layers at them."""
        size = max(
            sum(_aligned_nbytes(weight.data) for weight in streamed.weights)
            for streamed in self._layers
        )
        # Separate allocations, so that the graph sees no hazard between the two buffers.
        buffers = [torch.zeros(size, dtype=torch.uint8, device=self._device) for _ in range(2)]
        for index, (_, weights) in enumerate(self._layers):
            free = buffers[index % 2]
            for part, weight in enumerate(weights):
                if (placeholder := weight.data).is_meta:
                    storage = free[: placeholder.nbytes].view(placeholder.dtype)
                    data = storage.as_strided(placeholder.shape, placeholder.stride())
                    weights[part] = replace(weight, data=data)
                free = free[_aligned_nbytes(placeholder) :]

    def prefetch(self, index: int) -> None:
        """Broadcast the next layer's weights.

        Call this before running the `index`-th added layer.
        """
        # No layer precedes the first, so the first also fetches its own weights.
        for layer, weights in self._layers[index + 1 if index else 0 : index + 2]:
            for weight in weights:
                ops.broadcast(_bytes_of(weight.data), layer % self._group.size, self._group.name)
