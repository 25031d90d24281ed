"""Puts a loaded model's matrices on the device's operators.

It goes by instance, since vLLM replaces layers by exact class name and misses subclasses.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.errors import StartupError
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.dsa import PitonDSAAttention
from vllm_piton.plugin.attention.mla import LinearByHead, PitonMLAAttention
from vllm_piton.plugin.layers.basic import PackedLinearMethod, is_sharded_vocab_layer
from vllm_piton.plugin.layers.layer_sharding import LayerSharding
from vllm_piton.plugin.layers.moe import MoERunner, PackedMoEMethod
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.merge_shards import MergedShards
from vllm_piton.quant.online import Quantizer

# Each holds its `weights` as the device packed them.
Packed = PackedLinearMethod | PackedMoEMethod | PitonMLAAttention | PitonDSAAttention | LinearByHead
# Small, and a rounding in them changes which experts run.
_ROUTERS = ("gate", "router", "shared_expert_gate")


def matrices_of(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that will be packed."""
    return [
        *_linear_weights(model),
        *(stack for layer in _experts(model) for stack in _stacks(layer)),
    ]


def pack_by_head(
    model: nn.Module, placement: CopyTracker, config: VllmConfig, device: Device, ranks: Ranks
) -> None:
    """Before vLLM processes the weights, which would keep another copy of latent attention's."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if not isinstance(layer, MLAAttention | LinearByHead):
                continue
            weight: Any = (
                layer.kv_b_proj.weight if isinstance(layer, MLAAttention) else layer.weight
            )
            matrix = MergedShards(placement, weight).as_float()
            if isinstance(layer, LinearByHead):
                layer.pack(matrix, device)
            elif layer.attn_backend.is_sparse():
                setattr(parent, name, PitonDSAAttention(layer, matrix, config, device, ranks))
            else:
                setattr(parent, name, PitonMLAAttention(layer, matrix, device, ranks.dcp_tp_peers))
            _release(weight)


def pack_matrices(
    model: nn.Module,
    placement: CopyTracker,
    device: Device,
    bits: int | None,
    streamed: LayerSharding,
) -> None:
    """With `bits`, it also quantizes those that are in float."""
    for weight, layers in _linear_weights(model).items():
        if weight.numel():
            usage = WeightUsage(weight.dtype, _role_of(model, layers), layers[0] in streamed)
            parts = MergedShards(
                placement, weight, _quantizer(device, bits, usage.role, layers)
            ).as_matrices()
            method = PackedLinearMethod(parts, usage, device)
            for layer in layers:
                layer.quant_method = method
            if usage.movable:
                streamed.add_weights(layers[0], method.weights)
            _release(weight)
    streamed.allocate()
    for layer in _experts(model):
        quantize = _quantizer(device, bits, WeightRole.EXPERTS, [layer])
        gate_up, down = (
            MergedShards(placement, each, quantize).as_expert_stack(layer.layer_name)
            for each in _stacks(layer)
        )
        # vLLM's own is a module, which torch would replace only with another.
        del layer.quant_method
        layer.quant_method = PackedMoEMethod(layer, gate_up, down, device)
        for stack in _stacks(layer):
            _release(stack)
    for runner in model.modules():
        router = (
            getattr(runner.gate, "quant_method", None) if isinstance(runner, MoERunner) else None
        )
        if isinstance(router, PackedLinearMethod):
            # In 16 bits, near logits would tie.
            router.out_dtype = torch.float32


def _release(parameter: nn.Parameter) -> None:
    """Model code that still reads the matrix gets a shape error, not wrong numbers."""
    parameter.data = parameter.new_empty(0)


def _quantizer(
    device: Device, bits: int | None, role: WeightRole, layers: list[Any]
) -> Quantizer | None:
    if bits is None or role in (WeightRole.MOE_ROUTER, WeightRole.EMBEDDING):
        return None
    is_lm_head = any(isinstance(layer, VocabParallelEmbedding) for layer in layers)
    return device.weights.quantizer(8 if is_lm_head else bits, role, is_lm_head)


def _is_multiplied(model: nn.Module, layers: list[Any]) -> bool:
    """A model without a head multiplies with its embedding, here or on its last stage."""
    if any(isinstance(each, LinearBase | ParallelLMHead) for each in layers):
        return True
    if getattr(model, "is_pooling_model", False):
        return False
    if isinstance(getattr(model, "lm_head", None), PPMissingLayer):
        is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    else:
        is_tied = not any(isinstance(module, ParallelLMHead) for module in model.modules())
    return is_tied and any(isinstance(each, VocabParallelEmbedding) for each in layers)


def _role_of(model: nn.Module, layers: list[Any]) -> WeightRole:
    if any(not isinstance(layer, LinearBase | ParallelLMHead) for layer in layers):
        return WeightRole.TIED_EMBEDDING if _is_multiplied(model, layers) else WeightRole.EMBEDDING
    is_router = getattr(layers[0], "prefix", "").rpartition(".")[2] in _ROUTERS
    return WeightRole.MOE_ROUTER if is_router else WeightRole.LINEAR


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

    packed = {
        parameter: modules
        for parameter, modules in users.items()
        if all(_reads_through_method(each, parameter) for each in modules)
        and (is_sharded_vocab_layer(modules[0]) or _is_multiplied(model, modules))
    }
    if any(is_sharded_vocab_layer(each) and each.weight not in packed for each in model.modules()):
        raise StartupError("Piton cannot cut this model's embedding among ranks. Use only stages.")
    return packed


def _reads_through_method(module: nn.Module, parameter: nn.Parameter) -> bool:
    return (
        isinstance(module, LinearBase | VocabParallelEmbedding)
        and type(module.quant_method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        and module.weight is parameter
        and parameter.dim() == 2
    )
