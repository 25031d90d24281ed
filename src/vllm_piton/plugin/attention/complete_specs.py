"""Completes each layer's `LayerSpec` with what vLLM's model code does not pass to the layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.utils import extract_layer_index

from vllm_piton.devices.interface.device import Device
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.dsa import dsa_cp_group_of
from vllm_piton.plugin.attention.kv_layer import DSALayerSpec, MLALayerSpec, SSMLayerSpec
from vllm_piton.plugin.compat.model_fixes import fix_sliding_window
from vllm_piton.plugin.config.features import has_bidirectional_images
from vllm_piton.plugin.config.spec_methods import DraftKind, draft_kind_of
from vllm_piton.quant.checkpoint import Checkpoint
from vllm_piton.quant.modelslim import layers_with_kv_cache_scales, read_kv_cache_scales


def complete_layer_specs(
    model: Any,
    layers: Mapping[str, Any],
    config: VllmConfig,
    model_config: ModelConfig,
    quantized: Checkpoint | None,
    device: Device,
    ranks: Ranks,
) -> None:
    """Give each of a loaded model's KV cache `layers` its final spec.

    `model_config` is the target's or the drafter's, whichever `model` is. `quantized` is the
    model's checkpoint if it is quantized, and may have static scales for an int8 KV cache.
    """
    is_draft = model_config.runner_type == "draft"
    non_causal = _non_causal_layers(model, config) if is_draft else set()
    has_images = not is_draft and has_bidirectional_images(model_config)
    scaled_modules = layers_with_kv_cache_scales(quantized) if quantized else ()
    calibrated = {extract_layer_index(name): name for name in scaled_modules}
    for name, layer in layers.items():
        spec = replace(layer.impl.spec, is_draft=is_draft)
        if isinstance(spec, SSMLayerSpec):
            spec = _with_device_state_dtype(spec, config, device)
        elif isinstance(spec, DSALayerSpec):
            if spec.allows_dsa_cp:
                spec = replace(spec, dsa_cp_group=dsa_cp_group_of(config, ranks))
        else:
            is_mla = isinstance(spec, MLALayerSpec)
            spec = replace(
                spec,
                total_num_kv_heads=1 if is_mla else model_config.get_total_num_kv_heads(),
                sliding_window=fix_sliding_window(model_config, spec.sliding_window),
                causal=name not in non_causal,
                chunk_size=getattr(layer, "attention_chunk_size", 0),
                sees_whole_images=has_images and getattr(layer, "use_mm_prefix", True),
            )
            # A calibrated layer gets an int8 KV cache, unless `--kv-cache-dtype` names a dtype.
            module = calibrated and calibrated.get(extract_layer_index(name))
            if quantized and module and layer.kv_cache_dtype == "auto":
                scales = _channel_scales(
                    quantized, module, layer, spec.total_num_kv_heads, ranks.tp_group
                )
                spec = replace(spec, channel_scales=scales.to(device.torch_device))
        layer.impl.spec = spec


def _non_causal_layers(drafter: Any, config: VllmConfig) -> set[str]:
    """Find the non-causal attention layers: a block drafter sets `causal` on their parents."""
    if draft_kind_of(config) is not DraftKind.BLOCK:
        return set()
    modules = (layer.self_attn for layer in drafter.model.layers)
    return {module.attn.layer_name for module in modules if not module.causal}


def _with_device_state_dtype(
    spec: SSMLayerSpec, config: VllmConfig, device: Device
) -> SSMLayerSpec:
    """Use the dtype that the device prefers for an `ssm_state`, unless a flag names one."""
    cache_config = config.cache_config
    is_auto = cache_config.mamba_cache_dtype == cache_config.mamba_ssm_cache_dtype == "auto"
    if is_auto and device.kv_cache.ssm_state_dtype:
        return replace(spec, shape=replace(spec.shape, dtype=device.kv_cache.ssm_state_dtype))
    return spec


def _channel_scales(
    checkpoint: Checkpoint, module: str, layer: Any, total_num_kv_heads: int, tp_group: Group
) -> Tensor:
    """Read an attention module's static KV cache scales, for this TP rank's KV heads."""
    head_sizes = layer.head_size, layer.head_size_v
    scales = read_kv_cache_scales(checkpoint, module, total_num_kv_heads, *head_sizes)
    first = tp_group.rank * total_num_kv_heads // tp_group.size
    return scales[:, first : first + layer.num_kv_heads].contiguous()
