"""A Cell's parameters, as memory of torch's that the ordinary loader fills."""

from typing import NamedTuple

import mindspore
import torch
from torch import Tensor, nn

from vllm_piton.plugin.mindspore.runtime import to_mindspore


class Cut(NamedTuple):
    """Along `axis`, each of a stored tensor's `sections` has `parts`, and a rank takes one."""

    axis: int = 0
    part: int = 0
    parts: int = 1
    sections: int = 1


class Shared(NamedTuple):
    parameter: nn.Parameter
    cut: Cut

    def load(self, stored: Tensor) -> None:
        own, (axis, part, parts, sections) = self.parameter.data, self.cut
        whole = [size * (parts if i == axis else 1) for i, size in enumerate(own.shape)]
        if list(stored.shape) != whole:
            raise ValueError(f"the Cell takes {whole}")
        if parts == 1:
            own.copy_(stored)
            return
        for into, section in zip(*(x.chunk(sections, axis) for x in (own, stored)), strict=True):
            into.copy_(section.chunk(parts, axis)[part])


def memory_for(parameter: mindspore.Parameter, device: torch.device) -> nn.Parameter:
    """From here on the Cell computes with it. It takes no pages until it is written."""
    dtype = getattr(torch, str(parameter.dtype).lower())
    memory = torch.empty(parameter.shape, dtype=dtype, device=device)
    parameter.set_data(to_mindspore(memory))
    assert parameter.data_ptr() == memory.data_ptr(), "MindSpore has made a copy"
    return nn.Parameter(memory, requires_grad=False)
