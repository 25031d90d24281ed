"""MoE routing (top-k expert selection) on `ops.moe_route`, in place of vLLM's routers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter

from vllm_piton import ops
from vllm_piton.errors import StartupError

_TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
# Llama 4's routing function, which is top-k with sigmoid scores.
_SIGMOID_FUNCTION = "Llama4MoE.custom_routing_function"


def router_for(stock: Any, layer: RoutedExperts) -> Any:
    """Return the router that computes what vLLM's `stock` router of `layer` does."""
    name = type(stock).__name__
    if name == "CustomRoutingRouter":
        function = stock.custom_routing_function
        if hasattr(owner := getattr(function, "__self__", None), "per_expert_scale"):
            return ScaledExpertsRouter(stock, layer, owner)
        is_sigmoid = getattr(function, "__qualname__", "") == _SIGMOID_FUNCTION
        # Any other routing function of a model's own runs unchanged.
        return TopKRouter(stock, layer, "sigmoid") if is_sigmoid else stock
    has_identities = isinstance(stock, ZeroExpertRouter) and stock.zero_expert_type == "identity"
    if not (name in _TOP_K_ROUTERS or has_identities) or layer.scoring_func not in ops.SCORINGS:
        raise StartupError(
            f"Piton does not support experts with the router {name} and {layer.scoring_func} "
            "scores. Choose another model."
        )
    return (
        IdentityExpertRouter(stock)
        if has_identities
        else TopKRouter(stock, layer, layer.scoring_func)
    )


class TopKRouter(BaseRouter):
    """MoE routing: selects each token's top-k experts, and gives their routing weights.

    It replaces vLLM's plain, biased and grouped top-k routers, with the settings of `stock` and
    `layer`. It also does DeepSeek V4's hash routing by token id.
    """

    def __init__(self, stock: Any, layer: RoutedExperts, scoring: str) -> None:
        super().__init__(stock.top_k, stock.global_num_experts, stock.eplb_state)
        self._method_type = stock.routing_method_type
        groups, top_groups = (
            (layer.num_expert_group, layer.topk_group) if layer.use_grouped_topk else (1, 1)
        )
        # A plain assignment would register these parameters here too, under a second name.
        vars(self)["correction"] = getattr(stock, "e_score_correction_bias", None)
        vars(self)["hash_table"] = layer.hash_indices_table
        self._route = partial(
            ops.moe_route,
            top_k=self.top_k,
            num_groups=groups or 1,
            topk_groups=top_groups or 1,
            scoring=scoring,
            renormalize=bool(layer.renormalize),
            scale=float(layer.routed_scaling_factor),
        )

    @property
    def routing_method_type(self) -> Any:
        return self._method_type

    def _compute_routing(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        *_: Any,
        input_ids: Tensor | None = None,
        **__: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return each token's routing weights and expert ids, both [num_tokens, top_k]."""
        table = vars(self)["hash_table"]
        hashed_ids = (
            None if table is None or input_ids is None else torch.embedding(table, input_ids)
        )
        return self._route(router_logits, vars(self)["correction"], fixed_ids=hashed_ids)


class ScaledExpertsRouter(TopKRouter):
    """Gemma 4's routing: softmax top-k, with each weight times `owner.per_expert_scale`."""

    def __init__(self, stock: Any, layer: RoutedExperts, owner: Any) -> None:
        super().__init__(stock, layer, "softmax")
        vars(self)["owner"] = owner

    def _compute_routing(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        weights, ids = super()._compute_routing(*args, **kwargs)
        # The lookup is for int32, and only moves the bits.
        table = vars(self)["owner"].per_expert_scale.float().view(torch.int32)[:, None]
        return weights * ops.map_experts(ids, table, None, None).view(torch.float32), ids


class IdentityExpertRouter(ZeroExpertRouter):
    """LongCat's routing, where the ids beyond the real experts stand for the identity function."""

    def __init__(self, stock: ZeroExpertRouter) -> None:
        vars(self).update(vars(stock))

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the real experts' weights and ids. The runner adds `zero_expert_output`."""
        options = self.top_k, 1, 1, self.scoring_func, self.renormalize, self.routed_scaling_factor
        weights, ids = ops.moe_route(router_logits, self.e_score_correction_bias, *options, None)
        is_identity = ids >= self.num_logical_experts
        share = (weights * is_identity).sum(1, keepdim=True)
        self._zero_expert_output = (hidden_states * share).to(hidden_states.dtype)
        return weights, ids.masked_fill(is_identity, -1)
