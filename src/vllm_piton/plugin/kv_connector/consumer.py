"""The scheduler's side of a decode server: which requests wait for how much of their cache."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.request import Request

from vllm_piton.kv_transfer.messages import Release, Renewal, Sharding
from vllm_piton.kv_transfer.receiver import KVSource, RecvRequest
from vllm_piton.plugin.kv_connector.metadata import Instructions

# From one prefill engine at a time. Each takes a connection from every rank, also while it waits.
_MOST_LOADS = 32
# Gives how many tokens can be had and how they are sharded, or None while that is not known.
Inquiry = Callable[[], tuple[int, Sharding] | None]


@dataclass
class _Wish:
    source: KVSource
    inquiry: Inquiry
    cached: int = 0


class Ordering:
    """A request has one try. After a failure or a preemption, this server computes it."""

    def __init__(self, manager: KVCacheManager, instructions: Instructions, lease: float) -> None:
        self._manager, self._instructions = manager, instructions
        self._lease, self._renewed = lease, time.monotonic()
        self._wishes: dict[str, _Wish] = {}
        self._loading: dict[str, tuple[KVSource, float]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._wishes

    def add(self, request: Request, source: KVSource, inquiry: Inquiry) -> None:
        self._wishes[request.request_id] = _Wish(source, inquiry)

    def lacking(self, request: Request, cached: int) -> int | None:
        """How many tokens it can get beyond the `cached` ones. None for "ask again"."""
        if not (wish := self._wishes.get(request.request_id)) or request.skip_reading_external_kv:
            return 0
        # With `n` above 1, the others find in the prefix cache what the first has fetched.
        beside = [each.key for each, _ in self._loading.values() if each.card == wish.source.card]
        if wish.source.key in beside or len(beside) >= _MOST_LOADS:
            return None
        if (answer := wish.inquiry()) is None:
            return None
        wish.cached, wish.source = cached, wish.source._replace(shard=answer[1])
        return max(0, answer[0] - cached)

    def allocated(self, name: str, blocks: KVCacheBlocks, tokens: int) -> None:
        if not tokens:
            return self._give_up(name)
        wish, tables = self._wishes.pop(name), blocks.get_block_ids()
        starts = [
            max(
                wish.cached,
                own.block_size
                * next((at for at, block in enumerate(table) if block), len(table) + 1),
            )
            for own, table in zip(
                self._manager.coordinator.single_type_managers, tables, strict=True
            )
        ]
        self._loading[name] = wish.source, time.monotonic()
        self._instructions.orders[name] = RecvRequest(
            wish.source, tables, starts, wish.cached + tokens
        )
        return None

    def arrived(self, name: str) -> float | None:
        """Returns how long it took, if it is a load of this connector's that is still wanted."""
        if name not in self._loading:
            return None
        source, began = self._loading.pop(name)
        self._release(source)
        return time.monotonic() - began

    def finish(self, name: str) -> None:
        """vLLM keeps the blocks of a load until every rank has said that it is over."""
        self._give_up(name)
        if self.arrived(name) is not None:
            self._instructions.cancelled.append(name)

    def renew_leases(self) -> None:
        """Of the requests that are still in the queue."""
        if time.monotonic() - self._renewed < self._lease / 4:
            return
        self._renewed, keys = time.monotonic(), defaultdict(list)
        for source in (wish.source for wish in self._wishes.values()):
            keys[source.card].append(source.key)
        self._instructions.news += ((card, Renewal(own)) for card, own in keys.items() if card)

    def _give_up(self, name: str) -> None:
        if wish := self._wishes.pop(name, None):
            self._release(wish.source)

    def _release(self, source: KVSource) -> None:
        if source.card:
            self._instructions.news.append((source.card, Release(source.key, source.may_wait)))
