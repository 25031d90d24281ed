"""Backs a MindSpore Cell's parameters with torch memory, and loads their TP shards."""

from collections.abc import Callable
from typing import NamedTuple

import mindspore
import torch
from torch import Tensor, nn

from vllm_piton.plugin.models.mindspore.runtime import to_mindspore


class TPShard(NamedTuple):
    """A rank's shard of a checkpoint tensor: number `part` of `parts` equal ones along `axis`."""

    axis: int = 0
    part: int = 0
    parts: int = 1
    # For a fused tensor such as QKV, the sizes on this rank of sections that are sharded apart.
    sections: tuple[int, ...] = ()


class ShardedParameter(NamedTuple):
    """A parameter or some of its rows, and the shard of a checkpoint tensor that fills it."""

    parameter: Tensor
    shard: TPShard

    @property
    def stored_shape(self) -> list[int]:
        """The shape that the whole tensor must have in the checkpoint."""
        sizes = enumerate(self.parameter.shape)
        return [size * (self.shard.parts if i == self.shard.axis else 1) for i, size in sizes]

    def load(self, stored: Tensor) -> None:
        """Copy this rank's shard of the whole tensor `stored` into the parameter."""
        data, (axis, part, parts, sections) = self.parameter.data, self.shard
        if parts == 1:
            data.copy_(stored)
            return
        sizes = list(sections) or [data.shape[axis]]
        stored_sections = stored.split([size * parts for size in sizes], axis)
        for destination, section in zip(data.split(sizes, axis), stored_sections, strict=True):
            destination.copy_(section.chunk(parts, axis)[part])


class LoadedByVllm(NamedTuple):
    """The shape of a checkpoint tensor, and the `weight_loader` of vLLM's that shards it."""

    stored_shape: list[int]
    load: Callable[[Tensor], object]


# Where a checkpoint tensor goes.
LoadTarget = ShardedParameter | LoadedByVllm


def back_with_torch(parameter: mindspore.Parameter, device: torch.device) -> nn.Parameter:
    """Point a Cell's parameter at new torch memory, and return that memory as a torch parameter.

    The memory is uninitialized, so it takes no OS pages until it is written.
    """
    dtype = getattr(torch, str(parameter.dtype).lower())
    memory = torch.empty(parameter.shape, dtype=dtype, device=device)
    parameter.set_data(to_mindspore(memory))
    assert parameter.data_ptr() == memory.data_ptr(), "MindSpore has made a copy"
    return nn.Parameter(memory, requires_grad=False)
