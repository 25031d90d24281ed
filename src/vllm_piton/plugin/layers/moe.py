"""MoE routing (top-k expert selection) and the routed experts, for vLLM's MoE layers.

`TopKRouter` does the routing with `ops.moe_route`, and `PackedMoEMethod` runs the experts with
`ops.moe_experts`. Both operators are defined in `ops/moe.py`, and the CPU's routing kernel is in
`csrc/kernels/moe_routing.cpp`. Importing this module registers `MoERunner`.
"""

from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from vllm_piton import ops
from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.errors import StartupError
from vllm_piton.parallel.expert_parallel import ExpertExchange
from vllm_piton.quant.matrix import Matrix, map_output_channels

_TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


class _Activation(NamedTuple):
    """An expert's gated activation, as `ops.moe_experts` takes it."""

    kind: str
    # The gate and the up projection are clamped to this, unless it is 0.
    limit: float = 0.0
    # Added to the up projection.
    shift: float = 0.0
    # Whether the checkpoint alternates the rows of the gate and the up projection.
    interleaved: bool = False


_ACTIVATIONS = MappingProxyType(
    {
        "silu": _Activation("silu"),
        "gelu": _Activation("gelu"),
        "gelu_tanh": _Activation("gelu_tanh"),
        "swigluoai": _Activation("quick_gelu", limit=7.0, shift=1.0, interleaved=True),
    }
)


def _unsupported(what: str) -> StartupError:
    return StartupError(f"Piton does not support experts with {what} yet. Choose another model.")


def _activation_of(layer: RoutedExperts) -> _Activation:
    activation = _ACTIVATIONS.get(layer.activation.value)
    if (
        not activation
        or layer.swiglu_alpha not in (None, 1.702)
        or layer.swiglu_beta not in (None, activation.shift)
    ):
        raise _unsupported(f"the activation {layer.activation.value}")
    if layer.apply_router_weight_on_input:
        raise _unsupported("routing weights applied to their input")
    return activation._replace(limit=float(layer.swiglu_limit or activation.limit))


def _check_hash_table(layer: RoutedExperts) -> None:
    """Refuse a bad entry in DeepSeek V4's `tid2eid`, which would fail a step with that token."""
    table, num_experts = layer.hash_indices_table, layer.moe_config.num_logical_experts
    if table is not None and not 0 <= table.min() <= table.max() < num_experts:
        raise StartupError(
            f"The checkpoint's tid2eid sends a token to an expert outside the model's "
            f"{num_experts}. Download it again."
        )


class TopKRouter(BaseRouter):
    """MoE routing: selects each token's top-k experts, and gives their routing weights.

    It replaces vLLM's plain, biased and grouped top-k routers, with the settings of `stock` and
    `layer`. It also does DeepSeek V4's hash routing by token id.
    """

    def __init__(self, stock: Any, layer: RoutedExperts) -> None:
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
            scoring=layer.scoring_func,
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


@moe_runner.MoERunner.register_oot
class MoERunner(moe_runner.MoERunner):
    """vLLM's MoE runner with `TopKRouter`, and without vLLM's own EP dispatch and combine."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layer, router = self.routed_experts, type(self.router).__name__
        # This refuses an unsupported activation before any weight is read.
        _activation_of(layer)
        # A model's custom routing function runs unchanged.
        if router == "CustomRoutingRouter":
            return
        if router not in _TOP_K_ROUTERS:
            raise _unsupported(f"the router {router}")
        if layer.scoring_func not in ops.SCORINGS:
            raise _unsupported(f"{layer.scoring_func} routing scores")
        self.router = TopKRouter(self.router, layer)

    def _select_forward(self) -> Callable[..., Any]:
        """Bypass vLLM's custom operator, which would hide the layer from graph capture."""
        return lambda x, logits, shared, ids, *_: self._forward_impl(x, logits, shared, ids)

    def _maybe_dispatch(self, hidden_states: Tensor, router_logits: Tensor) -> Any:
        """Dispatch nothing: `PackedMoEMethod` sends tokens to other ranks, and combines them."""
        return hidden_states, router_logits, None

    def _maybe_combine(self, shared_output: Tensor | None, hidden_states: Any) -> Any:
        return hidden_states if self.shared_experts is None else (shared_output, hidden_states)


class EPMetadata(NamedTuple):
    """One step's inputs for MoE layers whose experts lie on several ranks."""

    # [num_tokens, 1]: each token's position, which selects an expert's replica, or -1 for padding.
    token_positions: Tensor | None
    # Whether this step dispatches tokens by all-to-all, and not by all-gather.
    all_to_all: bool
    # See `ops.moe_all_to_all`. None if all DP ranks have equally many tokens.
    dp_num_tokens: Tensor | None = None


NO_EP = EPMetadata(None, False)


class PackedMoEMethod(FusedMoEMethodBase):
    """The `quant_method` of an MoE layer's routed experts, which owns their packed weights.

    `gate_up` is [num_experts, 2 * intermediate_size, hidden_size], and `down` is
    [num_experts, hidden_size, intermediate_size], both for this rank's experts.
    """

    # Set after loading, if tokens must travel to the experts of other ranks (EP or DP).
    exchange: ExpertExchange | None = None

    def __init__(self, layer: RoutedExperts, gate_up: Matrix, down: Matrix, device: Device) -> None:
        super().__init__(layer.moe_config)
        self._activation = _activation_of(layer)
        _check_hash_table(layer)
        self._num_experts, _, self._intermediate_size = down.shape
        usage = WeightUsage(
            layer.params_dtype, WeightRole.EXPERTS, layer.moe_config.moe_parallel_config.enable_eplb
        )
        self.weights = [
            device.weights.pack(stack, usage)
            for stack in (map_output_channels(gate_up, self._gate_then_up), down)
        ]
        bias = getattr(layer, "w13_bias", None)
        self._gate_up_bias = (
            None if bias is None else self._gate_then_up(bias.data[..., None])[..., 0]
        )
        # Among the TP ranks whose outputs are summed, only the first has this bias.
        self._down_bias = getattr(layer, "w2_bias", None)

    def _gate_then_up(self, stack: Tensor) -> Tensor:
        """Order each expert's rows as the gate and then the up projection, each half padded."""
        if self._activation.interleaved:
            halves = stack.unflatten(1, (-1, 2)).transpose(1, 2)
        else:
            halves = stack.unflatten(1, (2, -1))
        if missing := -self._intermediate_size % ops.GATE_MULTIPLE:
            halves = functional.pad(halves, (0, 0, 0, missing))
        return halves.flatten(1, 2)

    def apply(  # type: ignore[override]  # vLLM's own base classes disagree.
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """Return the weighted sum [num_tokens, hidden_size] of each token's routed experts.

        `topk_weights` and `topk_ids` are [num_tokens, top_k]. The runner adds the shared experts.
        """
        gate_up, down = self.weights
        arguments: Any = (
            x,
            topk_weights.to(torch.float32).contiguous(),
            topk_ids.to(torch.int32).contiguous(),
            gate_up,
            self._gate_up_bias,
            down,
            self._down_bias,
            self._num_experts,
            self._intermediate_size,
            self._activation.kind,
            self._activation.limit,
            self._activation.shift,
        )
        if not self.exchange:
            return ops.moe_experts(*arguments)
        positions, all_to_all, dp_num_tokens = get_forward_context().additional_kwargs["experts"]
        exchange = self.exchange.by_all_to_all if all_to_all else self.exchange.by_all_gather
        return exchange(positions, dp_num_tokens, *arguments)

    def expert_tensors(self, device: Device) -> list[Tensor]:
        """Return views [num_local_experts, ...] of all weights and biases, for EPLB to move."""
        stacks = (
            part
            for weight in self.weights
            for part in device.weights.split_by_expert(weight, self._num_experts)
        )
        return [*stacks, *(b.data for b in (self._gate_up_bias, self._down_bias) if b is not None)]

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: this method is given to a layer that has already loaded its weights."""

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Return None: only vLLM's own kernels read this config."""
