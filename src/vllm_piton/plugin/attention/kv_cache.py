"""Describes the layers' pages to vLLM, and lays out the cache that it then plans."""

from dataclasses import replace
from itertools import count
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig, KVCacheSpec, MambaSpec

from vllm_piton.batch.inputs import BlockTableShape
from vllm_piton.devices.interface.device import Device
from vllm_piton.kv_cache.raw_blocks import KVCachePool
from vllm_piton.kv_cache.spec import LayerRegion
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.attention.backend import KVCacheLayer
from vllm_piton.plugin.attention.custom_caches import CustomCache, SSMCache
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.config.preflight import dtype_of


def kv_cache_layers(config: VllmConfig) -> dict[str, Any]:
    """All that have a cache. Each has a `CacheUser` for its `impl`."""
    layers = config.compilation_config.static_forward_context.items()
    users = ((name, layer, getattr(layer, "impl", None)) for name, layer in layers)
    return {
        n: layer
        for n, layer, user in users
        if isinstance(user, KVCacheLayer) and not user.is_encoder
    }


def paged_attention_layers(config: VllmConfig) -> dict[str, Any]:
    """Those that find their keys by `GroupInputs`."""
    return {n: x for n, x in kv_cache_layers(config).items() if not isinstance(x, CustomCache)}


def block_shape(config: VllmConfig, layer: Any, spec: KVCacheSpec) -> Any:
    user: KVCacheLayer = layer.impl
    return user.page_shape(spec, dtype_of(config))


def layer_configs(config: VllmConfig, device: Device) -> dict[str, KVCacheLayerConfig]:
    configs = {}
    for name, layer in kv_cache_layers(config).items():
        if not layer.kv_sharing_target_layer_name and (own := layer.get_kv_cache_config(config)):
            shape = block_shape(config, layer, own.spec)
            spec = _sized(
                own.spec,
                device.kv_cache.page_size_bytes(shape),
                device.kv_cache.block_alignment(shape),
            )
            configs[name] = replace(own, spec=spec, is_draft=layer.impl.of_drafter)
    return configs


def _sized(spec: Any, page_bytes: int, alignment: int) -> KVCacheSpec:
    if isinstance(spec, MambaSpec):
        return replace(spec, shapes=((page_bytes,),), dtypes=(torch.uint8,))
    content = page_bytes // (spec.num_heads * spec.num_states)
    return replace(spec, state_content_bytes=content, block_stride_alignment=alignment)


def fit_block_size_to_ssm_state(config: VllmConfig, device: Device, engine: Peers) -> None:
    """A block holds attention's keys or a state, so it must have enough tokens for the second."""
    cache, layers = config.cache_config, paged_attention_layers(config).values()
    states = [x.shape for x in kv_cache_layers(config).values() if isinstance(x, SSMCache)]
    if not (states := [shape for own in engine.all_gather_object(states) for shape in own]):
        return
    own = [block_shape(config, x, x.get_kv_cache_config(config).spec) for x in layers]
    pages = [page for each in engine.all_gather_object(own) for page in each]
    page, unit = max(pages, key=device.kv_cache.page_size_bytes, default=None), cache.block_size

    def is_enough(tokens: int) -> bool:
        holds = not page or all(
            device.kv_cache.fits_ssm_state(replace(page, block_size=tokens), x) for x in states
        )
        # A step's drafts may then reach the end of only one block.
        return holds and tokens > 2 * config.num_speculative_tokens

    cache.block_size = next(filter(is_enough, count(unit, unit)))
    shapes = [replace(page, block_size=cache.block_size)] if page else states
    cache.mamba_page_size_padded = max(map(device.kv_cache.page_size_bytes, shapes))
    longest = config.model_config.max_model_len
    cache.mamba_block_size = cache.block_size if cache.enable_prefix_caching else longest
    logger.info("Piton's blocks have %d tokens, or one state.", cache.block_size)


def _groups_ahead(config: VllmConfig, device: Device) -> list[Any]:
    """As vLLM is about to make them of this rank's layers."""
    return get_global_kv_cache_groups(config, [layer_configs(config, device)])


def min_kv_cache_bytes(config: VllmConfig, device: Device) -> int:
    """The least cache that vLLM will start with: a request of full length, and the null block."""
    groups = _groups_ahead(config, device)
    blocks = 1 + sum(group.max_allocated_blocks_per_request(config) for group in groups)
    return blocks * max((group.page_size_bytes for group in groups), default=0)


def clamp_to_device_limit(config: VllmConfig, device: Device, size: int) -> int:
    layers = kv_cache_layers(config).values()
    if device.kv_cache.separate_ssm_memory and any(isinstance(each, SSMCache) for each in layers):
        size //= 2
    if device.kv_cache.max_layer_bytes is None or not paged_attention_layers(config):
        return size
    groups = _groups_ahead(config, device)
    return min(
        size, device.kv_cache.max_layer_bytes * max(len(group.layer_names) for group in groups)
    )


def max_seq_len(config: VllmConfig) -> int:
    return config.model_config.max_model_len + config.num_lookahead_tokens


def block_table_width(config: VllmConfig, plan: KVCacheConfig, group: int) -> int:
    return plan.kv_cache_groups[group].block_table_width(config, max_seq_len(config))


def group_shapes(
    config: VllmConfig, plan: KVCacheConfig, device: Device
) -> dict[int, BlockTableShape]:
    """Of the groups that have paged layers on this rank."""
    groups, shapes = layer_group_ids(config, plan), {}
    for name, layer in paged_attention_layers(config).items():
        group = groups[name]
        spec = plan.kv_cache_groups[group].kv_cache_specs[
            layer.kv_sharing_target_layer_name or name
        ]
        tokens = device.kv_cache.kernel_block_size(block_shape(config, layer, spec))
        pages = spec.block_size // tokens
        shapes[group] = BlockTableShape(
            tokens, block_table_width(config, plan, group) * pages, pages
        )
    return shapes


def layer_group_ids(config: VllmConfig, plan: KVCacheConfig) -> dict[str, int]:
    """Each attention layer's cache group."""
    groups = {name: i for i, group in enumerate(plan.kv_cache_groups) for name in group.layer_names}
    return {
        name: groups[layer.kv_sharing_target_layer_name or name]
        for name, layer in kv_cache_layers(config).items()
    }


def allocate(config: VllmConfig, plan: KVCacheConfig, device: Device) -> KVCachePool:
    specs = {
        name: spec for each in plan.kv_cache_groups for name, spec in each.kv_cache_specs.items()
    }
    (size,) = {tensor.size for tensor in plan.kv_cache_tensors} or {0}
    layers = kv_cache_layers(config)
    regions = {
        name: LayerRegion(
            tensor.offset + index * tensor.layer_stride,
            tensor.block_stride,
            block_shape(config, layers[name], specs[name]),
        )
        for tensor in plan.kv_cache_tensors
        for index, name in enumerate(tensor.layers)
    }
    return device.kv_cache.allocate(size, plan.num_blocks, regions)


def hand_out(config: VllmConfig, pool: KVCachePool) -> None:
    """Gives each layer its views."""
    layers = kv_cache_layers(config)
    for name, layer in layers.items():
        owner = layer.kv_sharing_target_layer_name or name
        scales = layers[owner].impl.channel_scales
        layer.impl.cache = pool.layers[owner]._replace(channel_scales=scales)
