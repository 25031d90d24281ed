"""A Cell's parameters, as memory of torch's that the ordinary loader fills."""

from typing import NamedTuple

import mindspore
import torch
from torch import Tensor, nn

from vllm_piton.plugin.models.mindspore.runtime import to_mindspore


class Cut(NamedTuple):
    """Along `axis`, each section of a stored tensor has `parts`, and a rank takes one."""

    axis: int = 0
    part: int = 0
    parts: int = 1
    # Their sizes on a rank, if there are several.
    sections: tuple[int, ...] = ()


class Shared(NamedTuple):
    parameter: nn.Parameter
    cut: Cut

    @property
    def stored_shape(self) -> list[int]:
        sizes = enumerate(self.parameter.shape)
        return [size * (self.cut.parts if i == self.cut.axis else 1) for i, size in sizes]

    def load(self, stored: Tensor) -> None:
        own, (axis, part, parts, sections) = self.parameter.data, self.cut
        if parts == 1:
            own.copy_(stored)
            return
        sizes = list(sections) or [own.shape[axis]]
        wholes = stored.split([size * parts for size in sizes], axis)
        for into, whole in zip(own.split(sizes, axis), wholes, strict=True):
            into.copy_(whole.chunk(parts, axis)[part])


def memory_for(parameter: mindspore.Parameter, device: torch.device) -> nn.Parameter:
    """From here on the Cell computes with it. It takes no pages until it is written."""
    dtype = getattr(torch, str(parameter.dtype).lower())
    memory = torch.empty(parameter.shape, dtype=dtype, device=device)
    parameter.set_data(to_mindspore(memory))
    assert parameter.data_ptr() == memory.data_ptr(), "MindSpore has made a copy"
    return nn.Parameter(memory, requires_grad=False)
