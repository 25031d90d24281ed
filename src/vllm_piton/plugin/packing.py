"""Puts a loaded model's matrices on the device's operators.

It goes by instance, since vLLM replaces layers by exact class name and misses subclasses.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_piton.devices.device import Device, Role, Usage
from vllm_piton.plugin.assembly import Assembly
from vllm_piton.plugin.experts import MoERunner, PackedExperts
from vllm_piton.plugin.latent import LatentAttention
from vllm_piton.plugin.layers import PackedMethod
from vllm_piton.plugin.placement import Placement

# Each holds its `weights` as the device packed them.
Packed = PackedMethod | PackedExperts | LatentAttention
# Small, and a rounding in them changes which experts run.
_ROUTERS = ("gate", "router", "shared_expert_gate")


def matrices_of(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that will be packed."""
    return [
        *_linear_weights(model),
        *(stack for layer in _experts(model) for stack in _stacks(layer)),
    ]


def pack_latent_attention(model: nn.Module, placement: Placement, device: Device) -> None:
    """Before vLLM processes the weights, which would keep another copy of these."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, MLAAttention):
                weight: Any = layer.kv_b_proj.weight
                expansion = Assembly(placement, weight).in_float()
                setattr(parent, name, LatentAttention(layer, expansion, device))
                _release(weight)


def pack_matrices(model: nn.Module, placement: Placement, device: Device, bits: int | None) -> None:
    """With `bits`, it also quantizes those that are in float."""
    for weight, layers in _linear_weights(model).items():
        if weight.numel():
            parts = Assembly(placement, weight, bits and _bits_for(layers, bits)).parts()
            method = PackedMethod(parts, Usage(weight.dtype, _role_of(layers)), device)
            for layer in layers:
                layer.quant_method = method
            _release(weight)
    for layer in _experts(model):
        gate_up, down = (
            Assembly(placement, each, bits).stack(layer.layer_name) for each in _stacks(layer)
        )
        # vLLM's own is a module, which torch would replace only with another.
        del layer.quant_method
        layer.quant_method = PackedExperts(layer, gate_up, down, device)
        for stack in _stacks(layer):
            _release(stack)
    for runner in model.modules():
        router = (
            getattr(runner.gate, "quant_method", None) if isinstance(runner, MoERunner) else None
        )
        if isinstance(router, PackedMethod):
            # In 16 bits, near logits would tie.
            router.out_dtype = torch.float32


def _release(parameter: nn.Parameter) -> None:
    """Model code that still reads the matrix gets a shape error, not wrong numbers."""
    parameter.data = parameter.new_empty(0)


def _bits_for(layers: list[Any], bits: int) -> int | None:
    if any(isinstance(layer, VocabParallelEmbedding) for layer in layers):
        return 8
    return None if _role_of(layers) is Role.ROUTER else bits


def _role_of(layers: list[Any]) -> Role:
    if any(not isinstance(layer, LinearBase | ParallelLMHead) for layer in layers):
        return Role.TIED
    is_router = getattr(layers[0], "prefix", "").rpartition(".")[2] in _ROUTERS
    return Role.ROUTER if is_router else Role.LINEAR


def _experts(model: nn.Module) -> list[RoutedExperts]:
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def _stacks(layer: Any) -> tuple[nn.Parameter, nn.Parameter]:
    return layer.w13_weight, layer.w2_weight


def _linear_weights(model: nn.Module) -> dict[nn.Parameter, list[Any]]:
    """Each with the layers that share it."""
    users: dict[nn.Parameter, list[Any]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            users[parameter].append(module)

    # A model without a head multiplies with its embedding.
    has_head = any(isinstance(module, ParallelLMHead) for module in model.modules())
    head = ParallelLMHead if has_head else VocabParallelEmbedding
    return {
        parameter: modules
        for parameter, modules in users.items()
        if any(isinstance(each, LinearBase | head) for each in modules)
        and all(_reads_through_method(each, parameter) for each in modules)
    }


def _reads_through_method(module: nn.Module, parameter: nn.Parameter) -> bool:
    return (
        isinstance(module, LinearBase | VocabParallelEmbedding)
        and type(module.quant_method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        and module.weight is parameter
        and parameter.dim() == 2
    )
