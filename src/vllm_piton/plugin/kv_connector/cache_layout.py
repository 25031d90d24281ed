"""Describes a rank's cache and its place to the transfer."""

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
from vllm_piton.kv_transfer.settings import parse_transfer_settings
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.custom_caches import CustomCache, DSACache
from vllm_piton.plugin.forward.rank_model import RankModel
from vllm_piton.plugin.kv_connector.fingerprint import identity_of

_SEGMENT = 256


class Site(NamedTuple):
    """What all the connectors of a rank have in common."""

    cache: RankKVCache
    numbers: dict[str, int]
    # For every layer of the model.
    reaches: list[int]
    segment: int
    identity: Fingerprint
    peers: Peers
    rank: int
    # Among the ranks of all the server's engines.
    port_offset: int

    def station(self, config: KVTransferConfig) -> Endpoint:
        settings = parse_transfer_settings(config.kv_connector_extra_config)
        host = get_ip() if settings.host in ("0.0.0.0", "::") else settings.host
        address = host, config.kv_port and config.kv_port + self.port_offset
        own = self.identity, self.cache, self.rank, address, self.segment
        return Endpoint(settings, Secret.from_settings(settings), *own)


def _kind(layer: Layer, reach: int) -> str:
    if isinstance(layer, SSMLayer):
        return "states of " + " + ".join(f"{size} bytes of {dtype}" for dtype, size in layer.parts)
    assert isinstance(layer, AttentionLayer)
    shape = layer.shape
    kind = f"{'latent ' * shape.is_mla}{shape.head_size} + {shape.head_size_v}"
    if layer.ratio > 1:
        kind += f" for {layer.ratio} tokens"
    if shape.scaled_by:
        kind += f" in int8 by {shape.scaled_by}"
    # A window is kept in whole blocks, so both sides must cut it alike.
    return f"{kind} in a window of {reach + 1}, in blocks of {shape.block_size}" if reach else kind


def _is_whole(layer: object) -> bool:
    return isinstance(layer, CustomCache) and layer.is_replicated


def site_of(
    config: VllmConfig, device: Device, plan: KVCacheConfig, target: RankModel, model_name: str
) -> Site:
    partition = target.parallel
    ranks, modules = partition.ranks, kv_cache.kv_cache_layers(config)
    groups, tensor = kv_cache.layer_group_ids(config, plan), ranks.tp_group

    def layer_of(name: str, module: Any) -> Layer:
        spec = plan.kv_cache_groups[groups[name]].kv_cache_specs[name]
        shape = kv_cache.block_shape(config, module, spec)
        replicas = max(1, tensor.size // module.impl.spec.total_num_kv_heads)
        first = tensor.rank * shape.num_heads // replicas
        shard = KVShard() if _is_whole(module) else partition.context_parallel.shard
        place = groups[name], range(first, first + shape.num_heads), module.impl.cache, shard
        if isinstance(shape, SSMStateShape):
            return SSMLayer(*place, shape, spec.block_size)
        return AttentionLayer(
            *place, shape, module.spec.compress_ratio if isinstance(module, DSACache) else 1
        )

    own = {n: layer_of(n, m) for n, m in modules.items() if not m.kv_sharing_target_layer_name}
    windows = [group.sliding_window_reach for group in plan.kv_cache_groups]
    told = {
        name: (1 if isinstance(x, SSMLayer) else windows[x.group], _kind(x, windows[x.group]))
        for name, x in own.items()
    }
    windowed = (group.block_size for group in plan.kv_cache_groups if group.sliding_window_reach)
    # The stages come in order, and so do their layers.
    whole = {
        name: x for each in ranks.engine_peers.all_gather_object(told) for name, x in each.items()
    }
    numbers = {name: number for number, name in enumerate(whole) if name in own}
    reaches = [reach for reach, _ in whole.values()]

    sizes = config.parallel_config
    rank = ranks.engine_peers.group.rank() if ranks.engine_peers.group else 0
    return Site(
        RankKVCache(
            device,
            {numbers[name]: own[name] for name in own},
            partition.context_parallel.shard,
            frozenset(numbers[name] for name in own if _is_whole(modules[name])),
        ),
        numbers,
        reaches,
        math.gcd(*windowed) or _SEGMENT,
        identity_of(config, model_name, [kind for _, kind in whole.values()]),
        ranks.engine_peers,
        rank,
        sizes.data_parallel_index * sizes.world_size + rank,
    )
