"""Routing and experts for vLLM's mixtures. Importing this module registers the runner."""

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


class _Gate(NamedTuple):
    kind: str
    limit: float = 0.0
    shift: float = 0.0
    interleaved: bool = False


_GATES = MappingProxyType(
    {
        "silu": _Gate("silu"),
        "gelu": _Gate("gelu"),
        "gelu_tanh": _Gate("gelu_tanh"),
        "swigluoai": _Gate("quick_gelu", limit=7.0, shift=1.0, interleaved=True),
    }
)


def _refusal(what: str) -> StartupError:
    return StartupError(f"Piton does not support experts with {what} yet. Choose another model.")


def _gate_of(layer: RoutedExperts) -> _Gate:
    gate = _GATES.get(layer.activation.value)
    if (
        not gate
        or layer.swiglu_alpha not in (None, 1.702)
        or layer.swiglu_beta not in (None, gate.shift)
    ):
        raise _refusal(f"the activation {layer.activation.value}")
    if layer.apply_router_weight_on_input:
        raise _refusal("shares that scale their input")
    return gate._replace(limit=float(layer.swiglu_limit or gate.limit))


def _check_hash_table(layer: RoutedExperts) -> None:
    """A wrong entry of DeepSeek V4's `tid2eid` would fail the step in which its token comes."""
    table, count = layer.hash_indices_table, layer.moe_config.num_logical_experts
    if table is not None and not 0 <= table.min() <= table.max() < count:
        raise StartupError(
            f"The checkpoint's tid2eid sends a token to an expert outside the model's {count}. "
            "Download it again."
        )


class TopKRouter(BaseRouter):
    def __init__(self, stock: Any, layer: RoutedExperts) -> None:
        super().__init__(stock.top_k, stock.global_num_experts, stock.eplb_state)
        self._method_type = stock.routing_method_type
        groups, top_groups = (
            (layer.num_expert_group, layer.topk_group) if layer.use_grouped_topk else (1, 1)
        )
        # Not assigned, or the correction would become this module's and get a second name.
        vars(self)["correction"] = getattr(stock, "e_score_correction_bias", None)
        vars(self)["by_token"] = layer.hash_indices_table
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
        table = vars(self)["by_token"]
        given = None if table is None or input_ids is None else torch.embedding(table, input_ids)
        return self._route(router_logits, vars(self)["correction"], fixed_ids=given)


@moe_runner.MoERunner.register_oot
class MoERunner(moe_runner.MoERunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layer, router = self.routed_experts, type(self.router).__name__
        _gate_of(layer)
        # A model's own routing function runs as it is.
        if router == "CustomRoutingRouter":
            return
        if router not in _TOP_K_ROUTERS:
            raise _refusal(f"the router {router}")
        if layer.scoring_func not in ops.SCORINGS:
            raise _refusal(f"{layer.scoring_func} scores")
        self.router = TopKRouter(self.router, layer)

    def _select_forward(self) -> Callable[..., Any]:
        """Not through vLLM's own operator, which would hide the layer from capture."""
        return lambda x, logits, shared, ids, *_: self._forward_impl(x, logits, shared, ids)

    def _maybe_dispatch(self, hidden_states: Tensor, router_logits: Tensor) -> Any:
        """`PackedExperts` does the exchange between ranks, and the way back too."""
        return hidden_states, router_logits, None

    def _maybe_combine(self, shared_output: Tensor | None, hidden_states: Any) -> Any:
        return hidden_states if self.shared_experts is None else (shared_output, hidden_states)


class EPMetadata(NamedTuple):
    """What a step tells the experts that lie on several ranks."""

    token_positions: Tensor | None
    all_to_all: bool


NO_EP = EPMetadata(None, False)


class PackedMoEMethod(FusedMoEMethodBase):
    exchange: ExpertExchange | None = None

    def __init__(self, layer: RoutedExperts, gate_up: Matrix, down: Matrix, device: Device) -> None:
        super().__init__(layer.moe_config)
        self._gate = _gate_of(layer)
        _check_hash_table(layer)
        self._count, _, self._inner = down.shape
        usage = WeightUsage(
            layer.params_dtype, WeightRole.EXPERTS, layer.moe_config.moe_parallel_config.enable_eplb
        )
        self.weights = [
            device.weights.pack(each, usage)
            for each in (map_output_channels(gate_up, self._in_halves), down)
        ]
        bias = getattr(layer, "w13_bias", None)
        self._gate_up_bias = None if bias is None else self._in_halves(bias.data[..., None])[..., 0]
        # Of the ranks whose outputs are summed, only the first has this bias.
        self._down_bias = getattr(layer, "w2_bias", None)

    def _in_halves(self, stack: Tensor) -> Tensor:
        """With its rows as `ops.experts` takes them."""
        if self._gate.interleaved:
            halves = stack.unflatten(1, (-1, 2)).transpose(1, 2)
        else:
            halves = stack.unflatten(1, (2, -1))
        if missing := -self._inner % ops.GATE_MULTIPLE:
            halves = functional.pad(halves, (0, 0, 0, missing))
        return halves.flatten(1, 2)

    def apply(  # type: ignore[override]  # vLLM's base class breaks its own.
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """The runner adds the shared experts."""
        gate_up, down = self.weights
        arguments: Any = (
            x,
            topk_weights.to(torch.float32).contiguous(),
            topk_ids.to(torch.int32).contiguous(),
            gate_up,
            self._gate_up_bias,
            down,
            self._down_bias,
            self._count,
            self._inner,
            self._gate.kind,
            self._gate.limit,
            self._gate.shift,
        )
        if not self.exchange:
            return ops.moe_experts(*arguments)
        keys, all_to_all = get_forward_context().additional_kwargs["experts"]
        exchange = self.exchange.by_all_to_all if all_to_all else self.exchange.by_all_gather
        return exchange(keys, *arguments)

    def expert_tensors(self, device: Device) -> list[Tensor]:
        stacks = (
            part
            for each in self.weights
            for part in device.weights.split_by_expert(each, self._count)
        )
        return [*stacks, *(b.data for b in (self._gate_up_bias, self._down_bias) if b is not None)]

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """It takes over a layer that has them."""

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """That is for vLLM's own kernels."""
