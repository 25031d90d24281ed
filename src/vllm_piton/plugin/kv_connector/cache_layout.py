"""Describes a rank's cache and its place to the transfer."""

import math
from typing import Any, NamedTuple

from vllm.config import KVTransferConfig, VllmConfig
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.devices.interface.device import Device
from vllm_piton.kv_cache.spec import StateShape
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.chunks import RankCache
from vllm_piton.kv_transfer.layer_bytes import Layer, StateLayer, TokenLayer
from vllm_piton.kv_transfer.messages import Identity
from vllm_piton.kv_transfer.settings import parse_transfer_settings
from vllm_piton.kv_transfer.transport import Station
from vllm_piton.parallel.context.partition import Shard
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.custom_caches import EntryCache, OwnCache
from vllm_piton.plugin.forward.part import Part
from vllm_piton.plugin.kv_connector.fingerprint import identity_of

_SEGMENT = 256


class Site(NamedTuple):
    """What all the connectors of a rank have in common."""

    cache: RankCache
    numbers: dict[str, int]
    # For every layer of the model.
    reaches: list[int]
    segment: int
    identity: Identity
    peers: Peers
    rank: int
    # Among the ranks of all the server's engines.
    port_offset: int

    def station(self, config: KVTransferConfig) -> Station:
        settings = parse_transfer_settings(config.kv_connector_extra_config)
        host = get_ip() if settings.host in ("0.0.0.0", "::") else settings.host
        address = host, config.kv_port and config.kv_port + self.port_offset
        own = self.identity, self.cache, self.rank, address, self.segment
        return Station(settings, Secret.of(settings), *own)


def _kind(layer: Layer, reach: int) -> str:
    if isinstance(layer, StateLayer):
        return "states of " + " + ".join(f"{size} bytes of {dtype}" for dtype, size in layer.parts)
    assert isinstance(layer, TokenLayer)
    shape = layer.shape
    kind = f"{'latent ' * shape.latent}{shape.key_width} + {shape.value_width}"
    if layer.ratio > 1:
        kind += f" for {layer.ratio} tokens"
    if shape.scaled_by:
        kind += f" in int8 by {shape.scaled_by}"
    # A window is kept in whole blocks, so both sides must cut it alike.
    return f"{kind} in a window of {reach + 1}, in blocks of {shape.block_size}" if reach else kind


def _is_whole(layer: object) -> bool:
    return isinstance(layer, OwnCache) and layer.is_whole


def site_of(
    config: VllmConfig, device: Device, plan: KVCacheConfig, target: Part, model_name: str
) -> Site:
    partition = target.partition
    ranks, modules = partition.ranks, kv_cache.attention_layers(config)
    groups, tensor = kv_cache.layer_groups(config, plan), ranks.tensor

    def layer_of(name: str, module: Any) -> Layer:
        spec = plan.kv_cache_groups[groups[name]].kv_cache_specs[name]
        shape = kv_cache.page_shape(config, module, spec)
        first = tensor.rank * shape.heads // max(1, tensor.size // module.impl.total_heads)
        shard = Shard() if _is_whole(module) else partition.spread.shard
        place = groups[name], range(first, first + shape.heads), module.impl.cache, shard
        if isinstance(shape, StateShape):
            return StateLayer(*place, shape, spec.block_size)
        return TokenLayer(*place, shape, module.ratio if isinstance(module, EntryCache) else 1)

    own = {n: layer_of(n, m) for n, m in modules.items() if not m.kv_sharing_target_layer_name}
    windows = [group.sliding_window_reach for group in plan.kv_cache_groups]
    told = {
        name: (1 if isinstance(x, StateLayer) else windows[x.group], _kind(x, windows[x.group]))
        for name, x in own.items()
    }
    windowed = (group.block_size for group in plan.kv_cache_groups if group.sliding_window_reach)
    # The stages come in order, and so do their layers.
    whole = {name: x for each in ranks.engine_peers.gathered(told) for name, x in each.items()}
    numbers = {name: number for number, name in enumerate(whole) if name in own}
    reaches = [reach for reach, _ in whole.values()]

    sizes = config.parallel_config
    rank = ranks.engine_peers.group.rank() if ranks.engine_peers.group else 0
    return Site(
        RankCache(
            device,
            {numbers[name]: own[name] for name in own},
            partition.spread.shard,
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
