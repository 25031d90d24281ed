"""Describes the layers' pages to vLLM, and lays out the cache that it then plans."""

from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig, KVCacheSpec

from vllm_piton.batch.inputs import GroupShape
from vllm_piton.cache.pages import PageShape, Region
from vllm_piton.cache.pool import CachePool
from vllm_piton.devices.device import Device
from vllm_piton.plugin.attention import CacheUser
from vllm_piton.plugin.checkpoint import dtype_of


def attention_layers(config: VllmConfig) -> dict[str, Any]:
    layers = config.compilation_config.static_forward_context.items()
    return {name: layer for name, layer in layers if isinstance(layer, Attention | MLAAttention)}


def page_shape(config: VllmConfig, layer: Any, spec: KVCacheSpec) -> PageShape:
    user: CacheUser = layer.impl
    return user.page_shape(spec, dtype_of(config))


def layer_configs(config: VllmConfig, device: Device) -> dict[str, KVCacheLayerConfig]:
    configs = {}
    for name, layer in attention_layers(config).items():
        if not layer.kv_sharing_target_layer_name and (own := layer.get_kv_cache_config(config)):
            shape = page_shape(config, layer, own.spec)
            head_bytes = device.page_bytes(shape) // (shape.block_size * shape.heads)
            assert isinstance(own.spec, AttentionSpec)
            spec = replace(own.spec, state_content_bytes=head_bytes)
            configs[name] = replace(own, spec=spec, is_draft=layer.impl.of_drafter)
    return configs


def one_sequence_bytes(config: VllmConfig, device: Device) -> int:
    """The least cache that vLLM will start with: a request of full length, and the null block."""
    groups = get_global_kv_cache_groups(config, [layer_configs(config, device)])
    blocks = 1 + sum(group.max_allocated_blocks_per_request(config) for group in groups)
    return blocks * max(group.page_size_bytes for group in groups)


def within_device_limit(config: VllmConfig, device: Device, size: int) -> int:
    if device.largest_layer_cache is None:
        return size
    groups = get_global_kv_cache_groups(config, [layer_configs(config, device)])
    return min(size, device.largest_layer_cache * max(len(group.layer_names) for group in groups))


def longest_sequence(config: VllmConfig) -> int:
    return config.model_config.max_model_len + config.num_lookahead_tokens


def group_shapes(config: VllmConfig, plan: KVCacheConfig) -> list[GroupShape]:
    return [
        GroupShape(group.block_size, group.block_table_width(config, longest_sequence(config)))
        for group in plan.kv_cache_groups
    ]


def layer_groups(config: VllmConfig, plan: KVCacheConfig) -> dict[str, int]:
    """Each attention layer's cache group."""
    groups = {name: i for i, group in enumerate(plan.kv_cache_groups) for name in group.layer_names}
    return {
        name: groups[layer.kv_sharing_target_layer_name or name]
        for name, layer in attention_layers(config).items()
    }


def allocate(config: VllmConfig, plan: KVCacheConfig, device: Device) -> CachePool:
    """Also hands each attention layer its views."""
    specs = {
        name: spec for each in plan.kv_cache_groups for name, spec in each.kv_cache_specs.items()
    }
    (size,) = {tensor.size for tensor in plan.kv_cache_tensors}
    layers = attention_layers(config)
    regions = {
        name: Region(
            tensor.offset + index * tensor.layer_stride,
            tensor.block_stride,
            page_shape(config, layers[name], specs[name]),
        )
        for tensor in plan.kv_cache_tensors
        for index, name in enumerate(tensor.layers)
    }
    pool = device.allocate_cache(size, plan.num_blocks, regions)
    for name, layer in layers.items():
        owner = layer.kv_sharing_target_layer_name or name
        scales = layers[owner].impl.channel_scales
        layer.impl.cache = pool.layers[owner]._replace(channel_scales=scales)
    return pool
