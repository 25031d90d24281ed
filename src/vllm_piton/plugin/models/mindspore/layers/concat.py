"""Concatenation for MindSpore Cells, which unlike MindSpore's own can be part of a graph."""

from collections.abc import Sequence

import mindspore
import torch

from vllm_piton.plugin.models.mindspore.runtime import to_mindspore, to_torch


def concat(tensors: Sequence[mindspore.Tensor]) -> mindspore.Tensor:
    """Concatenate `tensors` along their last axis."""
    return to_mindspore(torch.cat([to_torch(x) for x in tensors], dim=-1))
