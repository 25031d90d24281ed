"""The scheduler's logic for reading a KV store: which requests find their prefix there."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from vllm.v1.request import Request

from vllm_piton.kv_transfer.auth import Secret, TokenChain
from vllm_piton.kv_transfer.receiver import KVSource
from vllm_piton.kv_transfer.store.load_policy import LoadPolicy
from vllm_piton.kv_transfer.store.lookup import StoredPrefix, StoreLookup
from vllm_piton.plugin.kv_connector.consumer import Available, Load
from vllm_piton.plugin.kv_connector.prompt_id import token_chain_of

# A load takes a request a step or two, in which as many tokens are computed.
_MIN_TOKENS = 16
NOTHING = Available(0, KVSource(b"", [], None))


@dataclass
class _Search:
    chain: TokenChain
    # The hit in the local prefix cache when the lookup began.
    num_cached: int
    poll: Callable[[], StoredPrefix | None]
    # The tier that has a prefix to load, if any, and whether computing that is faster.
    tier: str | None = None
    is_skipped: bool = False
    is_done: bool = False
    # The hashes of the segments to load, if they are stored just as a writer would store them.
    stored_hashes: frozenset[bytes] = frozenset()


class StoreReader:
    """Looks up a prompt when the scheduler first considers it, and counts hits and misses."""

    def __init__(
        self,
        lookup: StoreLookup,
        policy: LoadPolicy,
        secret: Secret,
        segment_size: int,
        count: Callable[[str, str], None],
    ) -> None:
        """`count` adds one to a tier's named counter."""
        self._lookup, self._policy, self._count = lookup, policy, count
        self._secret, self._segment_size = secret, segment_size
        self._searches: dict[str, _Search] = {}
        self._loading: dict[str, _Search] = {}

    def tier_of_load(self, request_id: str) -> str | None:
        """Return the tier from which a request is being loaded, if there is one."""
        return search.tier if (search := self._loading.get(request_id)) else None

    def poll(self, request: Request, num_cached: int) -> Available | None:
        """Return what to load of a prompt beyond `num_cached`, or None while the lookup runs."""
        num_tokens, search = request.num_prompt_tokens - 1, self._searches.get(request.request_id)
        if num_tokens - num_cached < _MIN_TOKENS:
            self._searches.pop(request.request_id, None)
            return NOTHING
        # The local hit shrinks if its blocks are evicted while the request waits.
        if not search or num_cached < search.num_cached:
            chain = token_chain_of(request, num_tokens, self._secret, self._segment_size)
            search = _Search(chain, num_cached, self._lookup.start(chain, num_cached))
            self._searches[request.request_id] = search
        if (found := search.poll()) is None:
            return None
        num_new, search.is_done = found.num_tokens - num_cached, True
        search.tier = found.tier if num_new >= _MIN_TOKENS else None
        search.is_skipped = not self._policy.should_load(num_new, time.monotonic())
        if not search.tier or search.is_skipped:
            return NOTHING
        # Requests that begin alike take turns, and then find each other's blocks in memory.
        hashes = search.chain.hashes_of(found.num_tokens)
        if found.is_in_place:
            search.stored_hashes = frozenset(hashes[num_cached // self._segment_size :])
        return Available(found.num_tokens, KVSource(hashes[0], hashes, None, shard=found.shard))

    def admit(self, request_id: str, is_loading: bool) -> None:
        """End the lookup of a request that has got its blocks, and count the tiers' misses."""
        if not (search := self._searches.pop(request_id, None)) or not search.is_done:
            return
        for tier in takewhile(lambda x: x != search.tier, self._lookup.tiers):
            self._count(tier, "misses")
        if search.tier and is_loading:
            self._loading[request_id] = search
        elif search.tier and search.is_skipped:
            self._count(search.tier, "skipped_loads")

    def end_load(self, request_id: str, load: Load, has_failed: bool) -> frozenset[bytes]:
        """Count a load that is over, if it was this reader's. One that has failed is a miss too.

        Returns the hashes of the segments that need not be stored again.
        """
        if not (search := self._loading.pop(request_id, None)):
            return frozenset()
        assert search.tier
        if has_failed:
            self._count(search.tier, "failed_loads")
            self._count(search.tier, "misses")
            self._policy.record_failure(load.began, time.monotonic())
            return frozenset()
        self._count(search.tier, "hits")
        self._policy.record_load(load.num_tokens, load.began, time.monotonic())
        return search.stored_hashes

    def forget(self, request_id: str) -> None:
        """Drop the lookup of a request that has ended."""
        self._loading.pop(request_id, None)
        self._searches.pop(request_id, None)

    def close(self) -> None:
        """Disconnect from the store."""
        self._lookup.close()
