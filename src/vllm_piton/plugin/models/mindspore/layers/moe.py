"""A router and its routed experts for MindSpore Cells, on packed weights in any format."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import mindspore
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_piton.errors import StartupError
from vllm_piton.plugin.models.mindspore.layers.base import KernelLayer, sibling
from vllm_piton.plugin.models.mindspore.parameters import (
    LoadedByVllm,
    LoadTarget,
    ShardedParameter,
    TPShard,
)
from vllm_piton.plugin.models.mindspore.rank import Rank
from vllm_piton.plugin.models.mindspore.runtime import to_mindspore


class FusedMoE(KernelLayer):
    """Top-k routing, and SwiGLU experts of which every TP rank holds a shard.

    In the checkpoint, expert 0 has the three layers `names` under `0` within this layer, and the
    router is `gate` beside it. Experts are chosen by their `scoring`, plus the router's
    `e_score_correction_bias` if it `has_correction_bias`, within the best `topk_groups` of
    `num_groups`. Their weights sum to 1 if `renormalize`, and are then multiplied by `scale`.
    """

    has_matrices = True

    def __init__(
        self,
        rank: Rank,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        num_groups: int = 1,
        topk_groups: int = 1,
        has_correction_bias: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        super().__init__(rank, hidden_size)
        if scoring not in ("softmax", "sigmoid"):
            raise StartupError(f"FusedMoE scores by softmax or sigmoid, and not by {scoring}.")
        is_grouped = 0 < topk_groups <= num_groups and not num_experts % num_groups
        if not (is_grouped and 0 < top_k <= num_experts // num_groups * topk_groups):
            raise StartupError(
                f"FusedMoE cannot choose {top_k} of {num_experts} experts from {topk_groups} of "
                f"{num_groups} equal groups."
            )
        rank.share(intermediate_size)
        self.num_experts, self.intermediate_size = num_experts, intermediate_size
        self.has_correction_bias, self.names = has_correction_bias, names
        self.routing: dict[str, Any] = {
            "top_k": top_k,
            "scoring_func": scoring,
            "renormalize": renormalize,
            "routed_scaling_factor": scale,
            "use_grouped_topk": True,
            "num_expert_group": num_groups,
            "topk_group": topk_groups,
        }

    def create_module(self, path: str, config: VllmConfig) -> nn.Module:
        hidden_size, num_experts = self.output_size, self.num_experts
        self.router: Any = ReplicatedLinear(
            hidden_size, num_experts, bias=False, prefix=sibling(path, "gate")
        )
        self.correction_bias = None
        if self.has_correction_bias:
            bias = torch.empty(num_experts, dtype=torch.float32)
            self.correction_bias = nn.Parameter(bias, requires_grad=False)
        return FusedMoEFactory(
            num_experts=num_experts,
            hidden_size=hidden_size,
            intermediate_size=self.intermediate_size,
            e_score_correction_bias=self.correction_bias,
            gate=self.router,
            prefix=path,
            **self.routing,
        )

    def load_targets(self, path: str) -> Mapping[str, LoadTarget]:
        router = {"weight": self.router.weight, "e_score_correction_bias": self.correction_bias}
        targets: dict[str, LoadTarget] = {
            sibling(path, f"gate.{name}"): ShardedParameter(parameter, TPShard())
            for name, parameter in router.items()
            if parameter is not None
        }
        experts, shape = self.module.routed_experts, [self.intermediate_size, self.output_size]
        # For the gate, up and down projections: vLLM's name, the stack, and the stored shape.
        projections = (
            ("w1", experts.w13_weight, shape),
            ("w3", experts.w13_weight, shape),
            ("w2", experts.w2_weight, shape[::-1]),
        )
        for name, (shard_id, stack, stored_shape) in zip(self.names, projections, strict=True):
            load = partial(experts.weight_loader, stack, weight_name="weight", shard_id=shard_id)
            for expert in range(self.num_experts):
                target = LoadedByVllm(stored_shape, partial(load, expert_id=expert))
                targets[f"{path}.{expert}.{name}.weight"] = target
        return targets

    def construct(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """Return the weighted sum [num_tokens, hidden_size] of each token's experts."""
        tensor = self.checked(x, self.output_size).contiguous()
        return to_mindspore(self.module(hidden_states=tensor, router_logits=tensor))
