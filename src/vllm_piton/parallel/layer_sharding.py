"""Layer sharding: one rank keeps a layer's matrix, and sends it to the others a layer ahead."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.parallel.group import Group

_ALIGNMENT = 512


class StreamedLayer(NamedTuple):
    layer: int
    # The packed parts of its projection. Only the first tensor of each is large.
    weights: list[list[Tensor]]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _aligned_nbytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


class WeightStream:
    """For one projection of all layers. Those of other ranks take turns in two slots."""

    def __init__(self, holders: Group, device: torch.device) -> None:
        self._holders, self._device = holders, device
        self._layers: list[StreamedLayer] = []

    def add(self, layer: int, weights: list[list[Tensor]]) -> None:
        """Takes the layers in order, each when it is packed. Lets go of other ranks' matrices."""
        if layer % self._holders.size != self._holders.rank:
            for weight in weights:
                weight[:] = [weight[0].to("meta"), *(small.clone() for small in weight[1:])]
        self._layers.append(StreamedLayer(layer, weights))

    def allocate(self) -> None:
        size = max(
            sum(_aligned_nbytes(weight[0]) for weight in each.weights) for each in self._layers
        )
        # Apart, so that a plan sees that filling one does not disturb the other.
        slots = [torch.zeros(size, dtype=torch.uint8, device=self._device) for _ in range(2)]
        for nth, (_, weights) in enumerate(self._layers):
            free = slots[nth % 2]
            for weight in weights:
                if (blank := weight[0]).is_meta:
                    place = free[: blank.nbytes].view(blank.dtype)
                    weight[0] = place.as_strided(blank.shape, blank.stride())
                free = free[_aligned_nbytes(blank) :]

    def prefetch(self, nth: int) -> None:
        """Call it before each use of the nth of its layers."""
        # No layer is ahead of the first, so that one fetches its own too.
        for layer, weights in self._layers[nth + 1 if nth else 0 : nth + 2]:
            for weight in weights:
                ops.broadcast(_bytes_of(weight[0]), layer % self._holders.size, self._holders.name)
