"""Packs a loaded model's weights into the device's layouts, and installs their quant methods.

Layers are converted by instance, since vLLM replaces layers by exact class name and so misses
subclasses.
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

# The objects whose `weights` attribute holds packed weights.
Packed = PackedLinearMethod | PackedMoEMethod | PitonMLAAttention | PitonDSAAttention | LinearByHead
# MoE routers stay in float: they are small, and quantizing them changes which experts run.
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def matrices_of(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that will be packed: of linear layers, embeddings and experts."""
    return [
        *_linear_weights(model),
        *(stack for layer in _moe_layers(model) for stack in _expert_weights(layer)),
    ]


def gemm_matrices_of(model: nn.Module) -> list[nn.Parameter]:
    """Return `matrices_of(model)` without the embeddings that no GEMM reads."""
    lookups = {
        x for x, layers in _linear_weights(model).items() if not _is_gemm_weight(model, layers)
    }
    return [x for x in matrices_of(model) if x not in lookups]


def pack_by_head(
    model: nn.Module, tracker: CopyTracker, config: VllmConfig, device: Device, ranks: Ranks
) -> None:
    """Pack the per-head weights, and replace vLLM's MLA layers with Piton's MLA or DSA layers.

    This must precede vLLM's post-load processing, which would keep a second copy of `kv_b_proj`.
    """
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if not isinstance(layer, MLAAttention | LinearByHead):
                continue
            weight: Any = (
                layer.kv_b_proj.weight if isinstance(layer, MLAAttention) else layer.weight
            )
            matrix = MergedShards(tracker, weight).as_float()
            if isinstance(layer, LinearByHead):
                layer.pack(matrix, device)
            elif layer.attn_backend.is_sparse():
                setattr(parent, name, PitonDSAAttention(layer, matrix, config, device, ranks))
            else:
                setattr(parent, name, PitonMLAAttention(layer, matrix, device, ranks.dcp_tp_peers))
            _release(weight)


def pack_matrices(
    model: nn.Module,
    tracker: CopyTracker,
    device: Device,
    online_method: str | None,
    layer_sharding: LayerSharding,
) -> None:
    """Pack every linear and MoE weight onto the device, and free its float parameter.

    With `online_method`, a value of `--quantization`, float weights are first quantized.
    """
    for weight, layers in _linear_weights(model).items():
        if weight.numel():
            usage = WeightUsage(weight.dtype, _role_of(model, layers), layers[0] in layer_sharding)
            quantize = _quantizer(device, online_method, usage.role, layers)
            matrices = MergedShards(tracker, weight, quantize).as_matrices()
            is_lookup = usage.role is WeightRole.EMBEDDING and not is_sharded_vocab_layer(layers[0])
            if is_lookup and isinstance(matrices[0], torch.Tensor):
                # A float embedding stays a plain table, which models may read themselves.
                continue
            method = PackedLinearMethod(matrices, usage, device)
            for layer in layers:
                layer.quant_method = method
            if usage.movable:
                layer_sharding.add_weights(layers[0], method.weights)
            _release(weight)
    layer_sharding.allocate()
    for layer in _moe_layers(model):
        quantize = _quantizer(device, online_method, WeightRole.EXPERTS, [layer])
        gate_up, down = (
            MergedShards(tracker, x, quantize).as_expert_stack(layer.layer_name)
            for x in _expert_weights(layer)
        )
        # vLLM's method is an `nn.Module`, which torch lets only another module replace.
        del layer.quant_method
        layer.quant_method = PackedMoEMethod(layer, gate_up, down, device)
        for stack in _expert_weights(layer):
            _release(stack)
    for runner in model.modules():
        router = (
            getattr(runner.gate, "quant_method", None) if isinstance(runner, MoERunner) else None
        )
        if isinstance(router, PackedLinearMethod):
            # In 16 bits, close router logits would tie.
            router.out_dtype = torch.float32


def _release(parameter: nn.Parameter) -> None:
    """Empty a parameter, so that code that still reads it gets a shape error, not wrong values."""
    parameter.data = parameter.new_empty(0)


def _quantizer(
    device: Device, method: str | None, role: WeightRole, layers: list[Any]
) -> Quantizer | None:
    if method is None or role in (WeightRole.MOE_ROUTER, WeightRole.EMBEDDING):
        return None
    is_lm_head = any(isinstance(layer, VocabParallelEmbedding) for layer in layers)
    if is_lm_head and method == "fp8":
        return None
    return device.weights.quantizer("int8" if is_lm_head else method, role, is_lm_head)


def _is_gemm_weight(model: nn.Module, layers: list[Any]) -> bool:
    """Return whether a GEMM reads the weight that `layers` share, on this or the last PP stage.

    A model without an `lm_head` computes its logits with its embedding.
    """
    if any(isinstance(x, LinearBase | ParallelLMHead) for x in layers):
        return True
    if getattr(model, "is_pooling_model", False):
        return False
    if isinstance(getattr(model, "lm_head", None), PPMissingLayer):
        is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    else:
        is_tied = not any(isinstance(module, ParallelLMHead) for module in model.modules())
    return is_tied and any(isinstance(x, VocabParallelEmbedding) for x in layers)


def _role_of(model: nn.Module, layers: list[Any]) -> WeightRole:
    if any(not isinstance(layer, LinearBase | ParallelLMHead) for layer in layers):
        return WeightRole.TIED_EMBEDDING if _is_gemm_weight(model, layers) else WeightRole.EMBEDDING
    is_router = getattr(layers[0], "prefix", "").rpartition(".")[2] in _ROUTER_NAMES
    return WeightRole.MOE_ROUTER if is_router else WeightRole.LINEAR


def _moe_layers(model: nn.Module) -> list[RoutedExperts]:
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def _expert_weights(layer: Any) -> tuple[nn.Parameter, nn.Parameter]:
    return layer.w13_weight, layer.w2_weight


def _linear_weights(model: nn.Module) -> dict[nn.Parameter, list[Any]]:
    """Return the linear and embedding weights to pack, each with the layers that share it."""
    users: dict[nn.Parameter, list[Any]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            users[parameter].append(module)

    packed = {
        parameter: modules
        for parameter, modules in users.items()
        if all(_uses_quant_method(x, parameter) for x in modules)
    }
    if any(is_sharded_vocab_layer(x) and x.weight not in packed for x in model.modules()):
        raise StartupError(
            "Piton cannot shard this model's embedding across TP ranks. Set "
            "--tensor-parallel-size 1, and use --pipeline-parallel-size instead."
        )
    return packed


def _uses_quant_method(module: nn.Module, parameter: nn.Parameter) -> bool:
    return (
        isinstance(module, LinearBase | VocabParallelEmbedding)
        and type(module.quant_method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        and module.weight is parameter
        and parameter.dim() == 2
    )
