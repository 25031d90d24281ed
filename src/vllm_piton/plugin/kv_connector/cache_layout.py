"""Describes one rank's KV cache to the KV connector: its layers, KV heads and shard of tokens."""

import math
from typing import Any, NamedTuple

from vllm.config import KVTransferConfig, VllmConfig
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.devices.interface.device import Device
from vllm_piton.kv_cache.spec import SSMStateShape
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.chunks import RankKVCache
from vllm_piton.kv_transfer.layer_bytes import AttentionLayer, Layer, SSMLayer
from vllm_piton.kv_transfer.messages import Fingerprint
from vllm_piton.kv_transfer.settings import TransferSettings, parse_transfer_settings
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.custom_caches import CustomCache, DSACache
from vllm_piton.plugin.forward.rank_model import RankModel
from vllm_piton.plugin.kv_connector.fingerprint import make_fingerprint

# Tokens per prefix hash and store entry, for a model without a sliding window.
_DEFAULT_SEGMENT_SIZE = 256


class CacheLayout(NamedTuple):
    """One rank's KV cache and its place in the engine, shared by all that rank's KV connectors."""

    kv_cache: RankKVCache
    # For each of this rank's layers, by name, its index in the whole model.
    layer_indices: dict[str, int]
    # For every layer of the model, how many earlier tokens it attends to, or 0 for all.
    window_reaches: list[int]
    segment_size: int
    fingerprint: Fingerprint
    # The ranks of this engine, and this one's index among them.
    peers: Peers
    rank: int
    # This rank's index among the ranks of all DP engines, which is added to `kv_port`.
    port_offset: int
    # True if a step without tokens keeps nothing waiting: no step in flight, PP stage or DP rank.
    steps_alone: bool

    def endpoint(self, config: KVTransferConfig) -> Endpoint:
        """Return the endpoint on which to build the transport of the connector with `config`."""
        settings = parse_transfer_settings(config.kv_connector_extra_config)
        address = own_address(settings), config.kv_port and config.kv_port + self.port_offset
        kv_cache = self.kv_cache._replace(joins_heads=settings.joins_heads)
        fields = self.fingerprint, kv_cache, self.rank, address, self.segment_size
        return Endpoint(settings, Secret.from_settings(settings), *fields)


def own_address(settings: TransferSettings) -> str:
    """Return the address at which other servers reach this process's host."""
    return get_ip() if settings.host in ("0.0.0.0", "::") else settings.host


def _describe_layer(layer: Layer, window_reach: int) -> str:
    """Describe a layer's cache format. The text enters the fingerprint, so it must not change."""
    if isinstance(layer, SSMLayer):
        sizes = (f"{size} bytes of {dtype}" for dtype, size in layer.fields)
        return "states of " + " + ".join(sizes)
    assert isinstance(layer, AttentionLayer)
    shape = layer.shape
    text = f"{'latent ' * shape.is_mla}{shape.head_size} + {shape.head_size_v}"
    if layer.compress_ratio > 1:
        text += f" for {layer.compress_ratio} tokens"
    if shape.scaled_by:
        text += f" in {'fp8' if shape.is_fp8 else 'int8'} by {shape.scaled_by}"
    # A sliding window is kept in whole blocks, so both servers need the same block size.
    return (
        f"{text} in a window of {window_reach + 1}, in blocks of {shape.block_size}"
        if window_reach
        else text
    )


def _is_unsharded(layer: object) -> bool:
    return isinstance(layer, CustomCache) and layer.is_replicated


def cache_layout_of(
    config: VllmConfig,
    device: Device,
    kv_cache_config: KVCacheConfig,
    target: RankModel,
    model_fingerprint: str,
) -> CacheLayout:
    """Describe this rank's allocated KV cache. All the engine's ranks must call it together."""
    parallel = target.parallel
    ranks, modules = parallel.ranks, kv_cache.kv_cache_layers(config)
    group_ids, tp = kv_cache.layer_group_ids(config, kv_cache_config), ranks.tp_group
    groups = kv_cache_config.kv_cache_groups

    def make_layer(name: str, module: Any) -> Layer:
        spec = groups[group_ids[name]].kv_cache_specs[name]
        shape = kv_cache.block_shape(config, module, spec)
        # With fewer KV heads than TP ranks, several ranks hold the same head.
        num_replicas = max(1, tp.size // module.impl.spec.total_num_kv_heads)
        first = tp.rank * shape.num_heads // num_replicas
        shard = KVShard() if _is_unsharded(module) else parallel.context_parallel.shard
        common = group_ids[name], range(first, first + shape.num_heads), module.impl.cache, shard
        if isinstance(shape, SSMStateShape):
            return SSMLayer(*common, shape, spec.block_size)
        compress_ratio = module.spec.compress_ratio if isinstance(module, DSACache) else 1
        return AttentionLayer(*common, shape, compress_ratio)

    layers = {n: make_layer(n, m) for n, m in modules.items() if not m.kv_sharing_target_layer_name}
    reaches = [group.sliding_window_reach for group in groups]
    local = {
        n: (
            1 if isinstance(layer, SSMLayer) else reaches[layer.group],
            _describe_layer(layer, reaches[layer.group]),
        )
        for n, layer in layers.items()
    }
    window_block_sizes = (group.block_size for group in groups if group.sliding_window_reach)
    # PP stages are gathered in order, so their layers are too.
    all_layers = {n: x for d in ranks.engine_peers.all_gather_object(local) for n, x in d.items()}
    indices = {name: index for index, name in enumerate(all_layers) if name in layers}
    window_reaches = [reach for reach, _ in all_layers.values()]

    parallel_config = config.parallel_config
    rank = ranks.engine_peers.group.rank() if ranks.engine_peers.group else 0
    return CacheLayout(
        RankKVCache(
            device,
            {indices[name]: layers[name] for name in layers},
            parallel.context_parallel.shard,
            frozenset(indices[name] for name in layers if _is_unsharded(modules[name])),
        ),
        indices,
        window_reaches,
        math.gcd(*window_block_sizes) or _DEFAULT_SEGMENT_SIZE,
        make_fingerprint(config, model_fingerprint, [text for _, text in all_layers.values()]),
        ranks.engine_peers,
        rank,
        parallel_config.data_parallel_index * parallel_config.world_size + rank,
        not device.copies.is_asynchronous
        and parallel_config.pipeline_parallel_size == parallel_config.data_parallel_size == 1,
    )
