"""The routed experts of vLLM's MoE layers, on `ops.moe_experts`.

Importing this module registers `MoERunner`, which takes its router from `moe_router.py`.
"""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from vllm_piton import ops
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.parallel.expert_parallel import ExpertExchange
from vllm_piton.plugin.layers.moe_router import router_for


class _Activation(NamedTuple):
    """An expert's activation, as `ops.expert_activation` takes it."""

    kind: str
    limit: float = 0.0
    up_constant: float = 0.0
    # Whether the checkpoint alternates the rows of the gate and the up projection.
    interleaved: bool = False


_CLAMPED_SWIGLU = _Activation("quick_gelu", limit=7.0, up_constant=1.0)
_ACTIVATIONS = MappingProxyType(
    {name: _Activation(name) for name in ("silu", "gelu", "gelu_tanh", "relu2")}
    | {name + ops.UNGATED: _Activation(name + ops.UNGATED) for name in ACTIVATIONS}
    | {
        "swigluoai": _CLAMPED_SWIGLU._replace(interleaved=True),
        "swigluoai_uninterleave": _CLAMPED_SWIGLU,
        "swiglustep": _Activation("swiglustep", limit=7.0),
    }
)


def _unsupported(what: str) -> StartupError:
    return StartupError(f"Piton does not support experts with {what}. Choose another model.")


def _activation_of(layer: RoutedExperts) -> _Activation:
    name, config = layer.activation.value, layer.moe_config
    if name == "situ":
        gate_cap, up_cap = config.activation_situ_beta, config.activation_situ_linear_beta
        return _Activation(name, float(gate_cap or 1), float(up_cap or 0))
    activation = _ACTIVATIONS.get(name)
    if (
        not activation
        or layer.swiglu_alpha not in (None, 1.702)
        or layer.swiglu_beta not in (None, activation.up_constant)
    ):
        raise _unsupported(f"the activation {name}")
    return activation._replace(limit=float(layer.swiglu_limit or activation.limit))


def _check_hash_table(layer: RoutedExperts) -> None:
    """Refuse a bad entry in DeepSeek V4's `tid2eid`, which would fail a step with that token."""
    table, num_experts = layer.hash_indices_table, layer.moe_config.num_logical_experts
    if table is not None and not 0 <= table.min() <= table.max() < num_experts:
        raise StartupError(
            f"The checkpoint's tid2eid sends a token to an expert outside the model's "
            f"{num_experts}. Download it again."
        )


@moe_runner.MoERunner.register_oot
class MoERunner(moe_runner.MoERunner):
    """vLLM's MoE runner with Piton's routers, and without vLLM's own EP dispatch and combine."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layer = self.routed_experts
        # These refuse an unsupported layer before any weight is read.
        _activation_of(layer)
        if layer.apply_router_weight_on_input and layer.top_k > 1:
            raise _unsupported("several routing weights applied to their input")
        self.router = router_for(self.router, layer)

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

    The loader sets `weights` to this rank's `gate_up`, in the order of `gate_then_up`, and `down`.
    `gate_up` is [num_experts, 2 * intermediate_size, hidden_size], or half of that without a gate.
    `down` is [num_experts, hidden_size, intermediate_size].
    """

    # Set after loading, if tokens must travel to the experts of other ranks (EP or DP).
    exchange: ExpertExchange | None = None
    # With LoRA on the experts, maps a number of tokens to the last arguments of its operator.
    lora_args: Callable[[int], tuple[Tensor, ...]] | None = None

    def __init__(self, layer: Any) -> None:
        """`layer` is a `RoutedExperts` whose parameters still have their shapes."""
        super().__init__(layer.moe_config)
        self._activation = _activation_of(layer)
        _check_hash_table(layer)
        self.num_experts, _, self.intermediate_size = layer.w2_weight.shape
        self.is_interleaved = self._activation.interleaved
        self.weights: list[ops.PackedWeight] = []
        bias = getattr(layer, "w13_bias", None)
        self._gate_up_bias = (
            None if bias is None else self.gate_then_up(bias.data[..., None])[..., 0]
        )
        # Among the TP ranks whose outputs are summed, only the first has this bias.
        self._down_bias = getattr(layer, "w2_bias", None)

    def gate_then_up(self, stack: Tensor) -> Tensor:
        """Order each expert's rows as the gate and then the up projection, each half padded."""
        if self.is_interleaved:
            halves = stack.unflatten(1, (-1, 2)).transpose(1, 2)
        else:
            halves = stack.unflatten(1, (-1, self.intermediate_size))
        if missing := -self.intermediate_size % ops.GATE_MULTIPLE:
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
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), topk_weights * 0 + 1
        arguments: Any = (
            x,
            topk_weights.to(torch.float32).contiguous(),
            topk_ids.to(torch.int32).contiguous(),
            gate_up,
            self._gate_up_bias,
            down,
            self._down_bias,
            self.num_experts,
            self.intermediate_size,
            self._activation.kind,
            self._activation.limit,
            self._activation.up_constant,
        )
        if self.lora_args:
            ids = (
                self.exchange.expert_map.local_ids(arguments[2]) if self.exchange else arguments[2]
            )
            adapted: Any = (*arguments[:2], ids, *arguments[3:], *self.lora_args(x.shape[0]))
            return ops.moe_experts_with_lora(*adapted)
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
            for part in device.weights.split_by_expert(weight, self.num_experts)
        )
        return [*stacks, *(b.data for b in (self._gate_up_bias, self._down_bias) if b is not None)]

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: this method is given to a layer that has already loaded its weights."""

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Return None: only vLLM's own kernels read this config."""
