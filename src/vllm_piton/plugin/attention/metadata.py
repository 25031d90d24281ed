"""Gives each layer of a model what it reads of a step, beyond the tables of paged attention."""

from collections.abc import Callable
from functools import partial

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.attention_metadata.builder import MetadataBuilder
from vllm_piton.attention_metadata.dsa import DSAAddressing, DSAMetadataBuilder
from vllm_piton.attention_metadata.ssm import SSMMetadataBuilder
from vllm_piton.attention_metadata.token_order import TokenOrderBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.context.rank import ContextParallel
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.custom_caches import DSACache, SSMCache


class LayerMetadataBuilders:
    def __init__(
        self,
        config: VllmConfig,
        plan: KVCacheConfig,
        spread: ContextParallel,
        room: BufferLimits,
        of_drafter: bool,
    ) -> None:
        self.builders: list[MetadataBuilder] = []
        self.ssm: SSMMetadataBuilder | None = None
        # By layer, from a row count to its inputs.
        self._views: dict[str, Callable[[int], object]] = {}
        groups = kv_cache.layer_group_ids(config, plan)
        own = {
            n: x
            for n, x in kv_cache.kv_cache_layers(config).items()
            if x.impl.of_drafter == of_drafter
        }

        if states := {name: groups[name] for name, x in own.items() if isinstance(x, SSMCache)}:
            (size,) = {plan.kv_cache_groups[group].block_size for group in states.values()}
            self.ssm = SSMMetadataBuilder(
                set(states.values()), size, room, spread.pcp_group, spread.max_decode_len
            )
            self.builders.append(self.ssm)
            self._views |= {name: partial(self.ssm.view, x) for name, x in states.items()}

        feeds: dict[DSAAddressing, DSAMetadataBuilder] = {}
        for name, layer in own.items():
            if isinstance(layer, DSACache):
                at = _addressing(config, plan, groups[name], layer, spread)
                if at not in feeds:
                    feeds[at] = DSAMetadataBuilder(at, room, spread.pcp_group)
                self._views[name] = feeds[at].view
        self.builders += feeds.values()

        layers = config.compilation_config.static_forward_context.items()
        if encoders := [
            n for n, x in layers if getattr(getattr(x, "impl", None), "is_encoder", False)
        ]:
            self.builders.append(order := TokenOrderBuilder(room, spread.pcp_group))
            self._views |= dict.fromkeys(encoders, order.view)

    def view(self, rows: int) -> dict[str, object]:
        return {name: view(rows) for name, view in self._views.items()}


def _addressing(
    config: VllmConfig, plan: KVCacheConfig, group: int, layer: DSACache, spread: ContextParallel
) -> DSAAddressing:
    shape = kv_cache.block_shape(
        config, layer, plan.kv_cache_groups[group].kv_cache_specs[layer.name]
    )
    shard = KVShard() if layer.is_whole else spread.shard
    width = kv_cache.block_table_width(config, plan, group)
    return DSAAddressing(group, width, shape.block_size, layer.ratio, shard, layer.lookers)
