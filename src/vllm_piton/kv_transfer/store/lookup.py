"""Prefix cache lookup in a KV store: how many tokens of a prompt any server has stored."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from functools import partial
from itertools import compress
from typing import NamedTuple

from vllm_piton.kv_transfer.auth import TokenChain
from vllm_piton.kv_transfer.messages import UNSHARDED, Directory, RankInfo, Sharding
from vllm_piton.kv_transfer.store.daemons import DaemonPool
from vllm_piton.kv_transfer.store.interface import (
    EntryName,
    EntryNames,
    Store,
    all_shards,
    canonical_shard,
    head_groups,
)
from vllm_piton.kv_transfer.store.tiers import TieredStore

# The scheduler waits this long for a lookup, so that a quick miss does not cost a request a step.
_QUICK_SECONDS = 0.003
# Prompts are computed locally while one lookup has run for the first of these times. A request
# waits for the second at most.
_STALL_SECONDS, _TIMEOUT_SECONDS = 2, 10
_TAIL_STEP = 16


class StoreGeometry(NamedTuple):
    """At which lengths a model's prefixes can be stored."""

    # For every layer of the model, how many earlier tokens it attends to, or 0 for all.
    window_reaches: Sequence[int]
    segment_size: int
    # With SSM layers, the tokens between two states that the prefix cache keeps. Otherwise 0.
    state_interval: int = 0
    joins_heads: bool = False

    @property
    def tail_step(self) -> int:
        """An answer is stored up to a multiple of this, so that a lookup has few lengths to try.

        A sliding window cannot go back, since the blocks before it are gone.
        """
        return self.state_interval or (1 if any(self.window_reaches) else _TAIL_STEP)


class StoredPrefix(NamedTuple):
    """The result of a lookup."""

    num_tokens: int = 0
    shard: Sharding = UNSHARDED
    # The slowest tier that a load needs.
    tier: str = ""
    # True if the fastest tier has it, in this engine's shards.
    is_in_place: bool = False


def _head_groups_by_layer(ranks: Sequence[RankInfo], joins_heads: bool) -> list[list[range]]:
    """Return, for every layer of the model, the KV heads of each of a segment's entries."""
    by_layer: dict[int, list[range]] = defaultdict(list)
    for layer, (first, last) in sorted({item for rank in ranks for item in rank.heads.items()}):
        by_layer[layer] += head_groups(range(first, last + 1), joins_heads)
    return list(by_layer.values())


class StoreLookup:
    """Finds a prompt's longest stored prefix, on a thread, so that the scheduler never blocks."""

    def __init__(
        self, store: TieredStore, names: EntryNames, directory: Directory, geometry: StoreGeometry
    ) -> None:
        self._store, self._names, self._geometry = store, names, geometry
        self.tiers = list(store.tiers)
        self._head_groups = _head_groups_by_layer(directory.ranks, geometry.joins_heads)
        self._unsharded = {layer for rank in directory.ranks for layer in rank.unsharded_layers}
        self._own_shard = canonical_shard(directory.ranks[0].shard)
        self._pool = DaemonPool(1, "piton-lookup")
        self._stalls_at = float("inf")

    def start(self, chain: TokenChain, num_cached: int) -> Callable[[], StoredPrefix | None]:
        """Start a lookup for the tokens after the first `num_cached`, and return its poll function.

        That function returns None while the lookup runs. A failure or a timeout is a miss.
        """
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        future = self._pool.submit(partial(self.find, chain, num_cached))
        wait([future], _QUICK_SECONDS)

        def poll() -> StoredPrefix | None:
            if future.done():
                has_failed = future.cancelled() or future.exception()
                return StoredPrefix() if has_failed else future.result()
            if time.monotonic() < min(deadline, self._stalls_at):
                return None
            future.cancel()
            return StoredPrefix()

        return poll

    def find(self, chain: TokenChain, num_cached: int) -> StoredPrefix:
        """Return the longest prefix whose tokens after the first `num_cached` are all stored."""
        self._stalls_at = time.monotonic() + _STALL_SECONDS
        try:
            num_tokens, shard = max(
                (self._longest_prefix(self._store, chain, num_cached, shard), shard)
                for shard in {UNSHARDED, self._own_shard}
            )
            faster = list(self._store.tiers.items())[:-1] if num_tokens else ()
            sufficient = (
                tier
                for tier, store in faster
                if self._longest_prefix(store, chain, num_cached, shard) == num_tokens
            )
            tier = next(sufficient, self.tiers[-1])
            is_in_place = tier == self.tiers[0] and shard == self._own_shard
            return StoredPrefix(num_tokens, shard, tier, is_in_place)
        finally:
            self._stalls_at = float("inf")

    def close(self) -> None:
        """Cancel the queued lookups and disconnect from the store."""
        self._pool.close()
        self._store.close()

    def _longest_prefix(
        self, store: Store, chain: TokenChain, num_cached: int, shard: Sharding
    ) -> int:
        size, reaches = self._geometry.segment_size, set(self._geometry.window_reaches)
        # These are pairs of a window reach and the index of a whole segment.
        asked, gaps = set[tuple[int, int]](), set[tuple[int, int]]()
        for length in self._likely_lengths(store, chain, num_cached, shard):
            # A layer needs no segment before its sliding window.
            needed = {
                reach: range(max(num_cached, reach and length - reach) // size, length // size)
                for reach in reaches
            }
            if any(index in needed[reach] for reach, index in gaps):
                continue
            new = {(reach, index) for reach in reaches for index in needed[reach]} - asked
            hashes = {(reach, index): chain.hashes[index] for reach, index in new}
            tail = {(reach, -1): chain.last_hash(length) for reach in reaches if length % size}
            if not (missing := self._gaps(store, hashes | tail, shard)):
                return length
            asked |= new
            gaps |= missing - tail.keys()
        return 0

    def _likely_lengths(
        self, store: Store, chain: TokenChain, num_cached: int, shard: Sharding
    ) -> list[int]:
        """Return the lengths at which the last layer has an entry, the longest first."""
        geometry, layer = self._geometry, len(self._head_groups) - 1
        size, first_shard = geometry.segment_size, self._shards(layer, shard)[0]
        num_tokens = len(chain.token_ids)

        def stored(candidates: Iterable[int]) -> set[int]:
            lengths = [x for x in set(candidates) if num_cached < x <= num_tokens]
            hashes = list(map(chain.last_hash, lengths))
            names = self._names.entry_names(hashes, layer, self._head_groups[-1][:1], first_shard)
            return set(compress(lengths, store.exist([name for (name,) in names])))

        if geometry.state_interval:
            return sorted(stored(range(0, num_tokens + 1, geometry.state_interval)), reverse=True)
        found = stored([*range(0, num_tokens, size), num_tokens])
        # An earlier answer may have ended within the next segment.
        if (longest := max(found, default=num_cached)) < num_tokens:
            start = longest - longest % size
            found |= stored(range(start, start + size, geometry.tail_step))
        return sorted(found, reverse=True)

    def _gaps(
        self, store: Store, hashes: dict[tuple[int, int], bytes], shard: Sharding
    ) -> set[tuple[int, int]]:
        """Return the keys of `hashes` whose segment is lacked by a layer with that window reach."""
        names, owners = list[EntryName](), list[tuple[int, int]]()
        for layer, reach in enumerate(self._geometry.window_reaches):
            keys = [key for key in hashes if key[0] == reach]
            for kv_shard in self._shards(layer, shard):
                location = [hashes[key] for key in keys], layer, self._head_groups[layer], kv_shard
                for key, heads in zip(keys, self._names.entry_names(*location), strict=True):
                    names += heads
                    owners += [key] * len(heads)
        return {key for key, exists in zip(owners, store.exist(names), strict=True) if not exists}

    def _shards(self, layer: int, shard: Sharding) -> Sequence[Sharding]:
        return all_shards(UNSHARDED if layer in self._unsharded else shard)
