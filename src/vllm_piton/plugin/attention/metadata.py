"""Gives each layer of a model what it reads of a step, beyond the tables of paged attention."""

from collections.abc import Callable
from functools import partial

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.attention_metadata.builder import Feed
from vllm_piton.attention_metadata.dsa import Addressing, EntryFeed
from vllm_piton.attention_metadata.ssm import StateFeed
from vllm_piton.attention_metadata.token_order import OrderFeed
from vllm_piton.batch.inputs import Room
from vllm_piton.parallel.context.partition import Shard
from vllm_piton.parallel.context.rank import Spread
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.custom_caches import EntryCache, StateCache


class LayerFeeds:
    def __init__(
        self, config: VllmConfig, plan: KVCacheConfig, spread: Spread, room: Room, of_drafter: bool
    ) -> None:
        self.feeds: list[Feed] = []
        self.states: StateFeed | None = None
        # By layer, from a row count to its inputs.
        self._views: dict[str, Callable[[int], object]] = {}
        groups = kv_cache.layer_groups(config, plan)
        own = {
            n: x
            for n, x in kv_cache.attention_layers(config).items()
            if x.impl.of_drafter == of_drafter
        }

        if states := {name: groups[name] for name, x in own.items() if isinstance(x, StateCache)}:
            (size,) = {plan.kv_cache_groups[group].block_size for group in states.values()}
            self.states = StateFeed(set(states.values()), size, room, spread.rows, spread.short)
            self.feeds.append(self.states)
            self._views |= {name: partial(self.states.view, x) for name, x in states.items()}

        feeds: dict[Addressing, EntryFeed] = {}
        for name, layer in own.items():
            if isinstance(layer, EntryCache):
                at = _addressing(config, plan, groups[name], layer, spread)
                if at not in feeds:
                    feeds[at] = EntryFeed(at, room, spread.rows)
                self._views[name] = feeds[at].view
        self.feeds += feeds.values()

        layers = config.compilation_config.static_forward_context.items()
        if encoders := [
            n for n, x in layers if getattr(getattr(x, "impl", None), "is_encoder", False)
        ]:
            self.feeds.append(order := OrderFeed(room, spread.rows))
            self._views |= dict.fromkeys(encoders, order.view)

    def view(self, rows: int) -> dict[str, object]:
        return {name: view(rows) for name, view in self._views.items()}


def _addressing(
    config: VllmConfig, plan: KVCacheConfig, group: int, layer: EntryCache, spread: Spread
) -> Addressing:
    shape = kv_cache.page_shape(
        config, layer, plan.kv_cache_groups[group].kv_cache_specs[layer.name]
    )
    shard = Shard() if layer.is_whole else spread.shard
    width = kv_cache.table_width(config, plan, group)
    return Addressing(group, width, shape.block_size, layer.ratio, shard, layer.lookers)
