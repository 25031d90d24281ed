"""Describes the layers' pages to vLLM, and lays out the cache that it then plans."""

from dataclasses import replace

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig, KVCacheSpec

from vllm_piton.batch.inputs import GroupShape
from vllm_piton.cache.pages import PageShape
from vllm_piton.cache.pool import CachePool
from vllm_piton.devices.device import Device
from vllm_piton.plugin.attention import PitonAttention


def attention_layers(config: VllmConfig) -> dict[str, Attention]:
    return get_layers_from_vllm_config(config, Attention)


def _page_shape(spec: KVCacheSpec) -> PageShape:
    assert isinstance(spec, AttentionSpec)
    return PageShape(
        spec.block_size, spec.num_kv_heads, spec.head_size, spec.head_size_v, spec.dtype
    )


def layer_configs(config: VllmConfig, device: Device) -> dict[str, KVCacheLayerConfig]:
    configs = {}
    for name, layer in attention_layers(config).items():
        if not layer.kv_sharing_target_layer_name and (own := layer.get_kv_cache_config(config)):
            shape = _page_shape(own.spec)
            head_bytes = device.page_bytes(shape) // (shape.block_size * shape.heads)
            assert isinstance(own.spec, AttentionSpec)
            configs[name] = replace(own, spec=replace(own.spec, state_content_bytes=head_bytes))
    return configs


def one_sequence_bytes(config: VllmConfig, device: Device) -> int:
    """The least cache that vLLM will start with: a request of full length, and the null block."""
    groups = get_global_kv_cache_groups(config, [layer_configs(config, device)])
    blocks = 1 + sum(group.max_allocated_blocks_per_request(config) for group in groups)
    return blocks * max(group.page_size_bytes for group in groups)


def group_shapes(config: VllmConfig, plan: KVCacheConfig) -> list[GroupShape]:
    longest = config.model_config.max_model_len + config.num_lookahead_tokens
    return [
        GroupShape(group.block_size, group.block_table_width(config, longest))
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
    memory, views = device.allocate(size), {}
    for tensor in plan.kv_cache_tensors:
        for index, name in enumerate(tensor.layers):
            pages = memory.as_strided(
                (plan.num_blocks, specs[name].page_size_bytes),
                (tensor.block_stride, 1),
                memory.storage_offset() + tensor.offset + index * tensor.layer_stride,
            )
            views[name] = device.view_pages(pages, _page_shape(specs[name]))
    for name, layer in attention_layers(config).items():
        assert isinstance(layer.impl, PitonAttention)
        layer.impl.cache = views[layer.kv_sharing_target_layer_name or name]
    return CachePool(memory, views)
