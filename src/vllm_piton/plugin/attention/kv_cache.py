"""Describes each layer's KV cache to vLLM, allocates vLLM's `KVCacheConfig`, and binds the layers.

The worker calls `layer_configs` first, and the model runner then calls `allocate` and `bind`.
"""

from collections.abc import Iterable, Mapping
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
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache, LayerRegion
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.attention.custom_caches import CustomCache, DSACache, SSMCache
from vllm_piton.plugin.attention.kv_layer import KVBinding, KVCacheLayer, LayerSpec
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.config.preflight import dtype_of


def _layers(config: VllmConfig, *, is_encoder: bool) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in config.compilation_config.static_forward_context.items()
        if isinstance(impl := getattr(layer, "impl", None), KVCacheLayer)
        and impl.spec.is_encoder == is_encoder
    }


def kv_cache_layers(config: VllmConfig) -> dict[str, Any]:
    """Return this rank's layers that use a KV cache or an SSM state, the drafter's included.

    The keys are layer names, and each layer's `impl` is a `KVCacheLayer`.
    """
    return _layers(config, is_encoder=False)


def encoder_attention_layers(config: VllmConfig) -> dict[str, Any]:
    """Return this rank's encoder-only attention layers by name. They have no KV cache."""
    return _layers(config, is_encoder=True)


def paged_attention_layers(config: VllmConfig) -> dict[str, Any]:
    """Return this rank's MHA, GQA and MLA layers by name: all KV cache layers but SSM and DSA."""
    layers = kv_cache_layers(config).items()
    return {name: layer for name, layer in layers if not isinstance(layer, CustomCache)}


def cross_attention_layers(config: VllmConfig) -> dict[str, Any]:
    """Return those of `paged_attention_layers` that attend to an encoder's output."""
    return {name: x for name, x in kv_cache_layers(config).items() if x.impl.spec.is_cross}


def block_shape(config: VllmConfig, layer: Any, vllm_spec: KVCacheSpec) -> Any:
    """Return the `KVBlockShape` or `SSMStateShape` of a layer that has the given `KVCacheSpec`."""
    spec: LayerSpec = layer.impl.spec
    return spec.block_shape(vllm_spec, dtype_of(config))


def layer_configs(config: VllmConfig, device: Device) -> dict[str, KVCacheLayerConfig]:
    """Describe each layer that owns a KV cache to vLLM, with the device's `page_size_bytes`."""
    configs = {}
    for name, layer in kv_cache_layers(config).items():
        if not layer.kv_sharing_target_layer_name and (stock := layer.get_kv_cache_config(config)):
            shape = block_shape(config, layer, stock.spec)
            spec = _with_page_size(
                stock.spec,
                device.kv_cache.page_size_bytes(shape),
                device.kv_cache.block_alignment(shape),
            )
            configs[name] = replace(stock, spec=spec, is_draft=layer.impl.spec.is_draft)
    return configs


def _with_page_size(spec: Any, page_size_bytes: int, alignment: int) -> KVCacheSpec:
    if isinstance(spec, MambaSpec):
        return replace(spec, shapes=((page_size_bytes,),), dtypes=(torch.uint8,))
    content_bytes = page_size_bytes // (spec.num_heads * spec.num_states)
    return replace(spec, state_content_bytes=content_bytes, block_stride_alignment=alignment)


def fit_block_size_to_ssm_state(config: VllmConfig, device: Device, engine_peers: Peers) -> None:
    """Raise `cache_config.block_size` until an attention block is as large as an SSM state.

    In a hybrid model any block may hold either. All ranks of the engine must make this call. It
    changes nothing in a model without SSM layers.
    """
    cache_config, layers = config.cache_config, kv_cache_layers(config).values()
    local_states = [layer.spec.shape for layer in layers if isinstance(layer, SSMCache)]
    states = [shape for shapes in engine_peers.all_gather_object(local_states) for shape in shapes]
    if not states:
        return

    def largest_block(of_layers: Iterable[Any]) -> KVBlockShape | None:
        local = [block_shape(config, x, x.get_kv_cache_config(config).spec) for x in of_layers]
        blocks = (shape for shapes in engine_peers.all_gather_object(local) for shape in shapes)
        return max(blocks, key=device.kv_cache.page_size_bytes, default=None)

    sparse = largest_block(x for x in layers if isinstance(x, DSACache) and not x.is_replicated)
    largest = sparse or largest_block(paged_attention_layers(config).values())
    multiple = cache_config.block_size

    def is_enough(block_size: int) -> bool:
        holds_states = not largest or all(
            device.kv_cache.fits_ssm_state(replace(largest, block_size=block_size), state)
            for state in states
        )
        # One step's draft tokens can then reach the end of at most one block.
        return holds_states and block_size > 2 * config.num_speculative_tokens

    cache_config.block_size = block_size = next(filter(is_enough, count(multiple, multiple)))
    shapes = [replace(largest, block_size=block_size)] if largest else states
    # Beside DSA's caches the layout is block-major, where page sizes may differ.
    cache_config.mamba_page_size_padded = (
        None if sparse else max(map(device.kv_cache.page_size_bytes, shapes))
    )
    max_len = config.model_config.max_model_len
    cache_config.mamba_block_size = block_size if cache_config.enable_prefix_caching else max_len
    logger.info("Piton's KV cache blocks hold %d tokens, or one SSM state.", block_size)


def _expected_groups(config: VllmConfig, device: Device) -> list[Any]:
    """Return the KV cache groups that vLLM will make of this rank's layers."""
    return get_global_kv_cache_groups(config, [layer_configs(config, device)])


def min_kv_cache_bytes(config: VllmConfig, device: Device) -> int:
    """Return the smallest KV cache that vLLM accepts: a full-length request and the null block."""
    groups = _expected_groups(config, device)
    num_blocks = 1 + sum(group.max_allocated_blocks_per_request(config) for group in groups)
    return num_blocks * max((group.page_size_bytes for group in groups), default=0)


def clamp_to_device_limit(config: VllmConfig, device: Device, size: int) -> int:
    """Lower a KV cache budget of `size` bytes to what the device can allocate and address.

    A device that keeps SSM states in a second allocation needs half of the budget for them.
    """
    layers = kv_cache_layers(config).values()
    if device.kv_cache.separate_ssm_memory and any(isinstance(layer, SSMCache) for layer in layers):
        size //= 2
    if device.kv_cache.max_layer_bytes is None or not paged_attention_layers(config):
        return size
    groups = _expected_groups(config, device)
    return min(
        size, device.kv_cache.max_layer_bytes * max(len(group.layer_names) for group in groups)
    )


def max_seq_len(config: VllmConfig) -> int:
    """Return the most positions that a request can have: `max_model_len` plus draft lookahead."""
    return config.model_config.max_model_len + config.num_lookahead_tokens


def block_table_width(config: VllmConfig, kv_cache_config: KVCacheConfig, group_id: int) -> int:
    """Return the most blocks that one request can have in a KV cache group."""
    length = max_seq_len(config)
    if config.model_config.is_encoder_decoder:
        length = max(length, config.scheduler_config.max_num_encoder_input_tokens)
    return kv_cache_config.kv_cache_groups[group_id].block_table_width(config, length)


def group_shapes(
    config: VllmConfig, kv_cache_config: KVCacheConfig, device: Device
) -> dict[int, BlockTableShape]:
    """Return the block table shape, in kernel blocks, of each group with paged attention layers."""
    group_ids, shapes = layer_group_ids(config, kv_cache_config), {}
    for name, layer in paged_attention_layers(config).items():
        group_id, owner = group_ids[name], layer.kv_sharing_target_layer_name or name
        spec = kv_cache_config.kv_cache_groups[group_id].kv_cache_specs[owner]
        kernel_block_size = device.kv_cache.kernel_block_size(block_shape(config, layer, spec))
        per_block = spec.block_size // kernel_block_size
        width = block_table_width(config, kv_cache_config, group_id) * per_block
        shapes[group_id] = BlockTableShape(kernel_block_size, width, per_block)
    return shapes


def layer_group_ids(config: VllmConfig, kv_cache_config: KVCacheConfig) -> dict[str, int]:
    """Return the index of each layer's KV cache group, by layer name."""
    groups = enumerate(kv_cache_config.kv_cache_groups)
    group_ids = {name: group_id for group_id, group in groups for name in group.layer_names}
    return {
        name: group_ids[layer.kv_sharing_target_layer_name or name]
        for name, layer in kv_cache_layers(config).items()
    }


def allocate(config: VllmConfig, kv_cache_config: KVCacheConfig, device: Device) -> KVCachePool:
    """Allocate this rank's KV cache on the device, with each layer where vLLM has placed it."""
    groups, tensors = kv_cache_config.kv_cache_groups, kv_cache_config.kv_cache_tensors
    specs = {name: spec for group in groups for name, spec in group.kv_cache_specs.items()}
    (size,) = {tensor.size for tensor in tensors} or {0}
    layers = kv_cache_layers(config)
    regions = {
        name: LayerRegion(
            tensor.offset + index * tensor.layer_stride,
            tensor.block_stride,
            block_shape(config, layers[name], specs[name]),
        )
        for tensor in tensors
        for index, name in enumerate(tensor.layers)
    }
    return device.kv_cache.allocate(size, kv_cache_config.num_blocks, regions)


def bind(
    config: VllmConfig,
    pool: KVCachePool,
    ring_caches: Mapping[str, LayerKVCache],
    is_kv_producer: bool,
) -> None:
    """Give each layer its `KVBinding`. Call this again after a reload has built new layers.

    With `is_kv_producer`, the target's layers report each KV cache write to the KV connector.
    """
    layers = kv_cache_layers(config)
    for name, layer in layers.items():
        owner = layer.kv_sharing_target_layer_name or name
        scales, ring_cache = layers[owner].impl.spec.channel_scales, ring_caches.get(name)
        # A drafter runs several times in a step, so its layers are sent when the step ends.
        reports_writes = is_kv_producer and owner == name and not layer.impl.spec.is_draft
        layer.impl.bind(
            KVBinding(
                cache=pool.layers[owner]._replace(channel_scales=scales),
                ring_cache=ring_cache._replace(channel_scales=scales) if ring_cache else None,
                connector_layer_name=name if reports_writes else None,
            )
        )
