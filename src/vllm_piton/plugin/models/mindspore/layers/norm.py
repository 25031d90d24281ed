"""RMSNorm for MindSpore Cells, with the residual addition fused into it."""

from collections.abc import Mapping
from typing import Any

import mindspore
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_piton import ops
from vllm_piton.plugin.models.mindspore.layers.base import KernelLayer
from vllm_piton.plugin.models.mindspore.parameters import LoadTarget, ShardedParameter, TPShard
from vllm_piton.plugin.models.mindspore.rank import Rank
from vllm_piton.plugin.models.mindspore.runtime import to_mindspore


class _Norm(nn.Module):
    """The torch side of `RMSNorm`. The loader adds SmoothQuant's bias to `forward` by a hook."""

    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.empty(size), requires_grad=False), epsilon

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return ops.rms_norm(x, self.weight, self.epsilon)
        return ops.add_rms_norm(x, residual, self.weight, self.epsilon)


class RMSNorm(KernelLayer):
    """An RMSNorm over the last axis, which has `size` elements. It computes in float32."""

    def __init__(self, rank: Rank, size: int, epsilon: float) -> None:
        super().__init__(rank, size)
        self.epsilon = float(epsilon)

    def create_module(self, path: str, config: VllmConfig) -> nn.Module:
        return _Norm(self.output_size, self.epsilon)

    def load_targets(self, path: str) -> Mapping[str, LoadTarget]:
        return {f"{path}.weight": ShardedParameter(self.module.weight, TPShard())}

    def construct(self, x: mindspore.Tensor, residual: mindspore.Tensor | None = None) -> Any:
        """Normalize `x` [num_tokens, size] or [num_tokens, heads, size].

        With a `residual`, both are [num_tokens, size]. Return the norm of their sum, and the sum.
        """
        if residual is None:
            tensor = self.checked(x, self.output_size, (2, 3))
            return to_mindspore(self.module(tensor, None))
        terms = self.checked(x, self.output_size), self.checked(residual, self.output_size)
        normed, total = self.module(*terms)
        return to_mindspore(normed), to_mindspore(total)
