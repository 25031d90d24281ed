"""The KV consumer's scheduler logic: which requests load how many tokens, into which blocks."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.request import Request

from vllm_piton.kv_transfer.messages import LeaseRenewal, Release
from vllm_piton.kv_transfer.receiver import KVSource, RecvRequest
from vllm_piton.plugin.kv_connector.metadata import StepMetadata

# Concurrent loads from one producer engine. Each holds a connection per rank, even while it waits.
_MAX_LOADS_PER_PRODUCER = 32
# Each load from a store may hold about 80 MiB per rank that waits to be written.
_MAX_LOADS_PER_STORE = 8


class Available(NamedTuple):
    """The length of the prefix that a request can load, and where it is."""

    num_tokens: int
    source: KVSource


class Load(NamedTuple):
    """A load that the workers have been told to run."""

    source: KVSource
    num_tokens: int
    began: float


# Takes the hit in the local prefix cache. Returns None while the result is unknown.
PollAvailable = Callable[[int], Available | None]


@dataclass
class _Waiting:
    source: KVSource
    poll: PollAvailable
    # The hit in the local prefix cache.
    num_cached: int = 0


class Consumer:
    """Tracks the requests that load their KV cache from a producer or a store.

    A request gets one attempt. After a failure or a preemption, it is computed locally.
    """

    def __init__(self, manager: KVCacheManager, metadata: StepMetadata, lease: float) -> None:
        """Instructions for the workers are collected in `metadata`. `lease` is in seconds."""
        self._manager, self._metadata = manager, metadata
        self._lease, self._last_renewal = lease, time.monotonic()
        self._waiting: dict[str, _Waiting] = {}
        self._loading: dict[str, Load] = {}

    def __contains__(self, request_id: str) -> bool:
        """Return whether a request is registered, and its load has not started yet."""
        return request_id in self._waiting

    def add(self, request: Request, source: KVSource, poll: PollAvailable) -> None:
        """Register a request that may load its KV cache. `poll` may refine its `source`."""
        self._waiting[request.request_id] = _Waiting(source, poll)

    def num_external_tokens(self, request: Request, num_cached: int) -> int | None:
        """Return how many tokens can be loaded beyond `num_cached`, or None for "ask again"."""
        entry = self._waiting.get(request.request_id)
        if not entry or request.skip_reading_external_kv:
            return 0
        if (available := entry.poll(num_cached)) is None:
            return None
        entry.num_cached, entry.source = num_cached, available.source
        if available.num_tokens <= num_cached:
            return 0
        in_flight = [
            load.source.prompt_id
            for load in self._loading.values()
            if load.source.engine_token == entry.source.engine_token
        ]
        limit = (
            _MAX_LOADS_PER_STORE if entry.source.engine_token is None else _MAX_LOADS_PER_PRODUCER
        )
        # With `n` above 1, the other samples wait, and then find the prompt in the prefix cache.
        if entry.source.prompt_id in in_flight or len(in_flight) >= limit:
            return None
        return available.num_tokens - num_cached

    def start_load(self, request_id: str, blocks: KVCacheBlocks, num_tokens: int) -> None:
        """Have the workers load `num_tokens` into a request's new blocks. 0 gives up the load."""
        if not num_tokens:
            return self._give_up(request_id)
        entry, block_ids = self._waiting.pop(request_id), blocks.get_block_ids()
        # A group with a sliding window begins with null blocks, which are not loaded.
        starts = [
            max(
                entry.num_cached,
                group.block_size * next((i for i, block in enumerate(ids) if block), len(ids) + 1),
            )
            for group, ids in zip(
                self._manager.coordinator.single_type_managers, block_ids, strict=True
            )
        ]
        self._loading[request_id] = Load(entry.source, num_tokens, time.monotonic())
        self._metadata.to_recv[request_id] = RecvRequest(
            entry.source, block_ids, starts, entry.num_cached + num_tokens
        )
        return None

    def end_load(self, request_id: str) -> Load | None:
        """Release the producer's blocks, and return the request's load, if it had one."""
        if load := self._loading.pop(request_id, None):
            self._release(load.source)
        return load

    def finish(self, request_id: str) -> None:
        """Forget a finished or aborted request, and cancel its load.

        vLLM keeps the blocks of a load until every worker has reported that it is over.
        """
        self._give_up(request_id)
        if self.end_load(request_id):
            self._metadata.to_cancel.append(request_id)

    def renew_leases(self) -> None:
        """Four times per lease, ask the producers to keep the prompts of the waiting requests."""
        if time.monotonic() - self._last_renewal < self._lease / 4:
            return
        self._last_renewal, by_producer = time.monotonic(), defaultdict(list)
        for source in (entry.source for entry in self._waiting.values()):
            by_producer[source.engine_token].append(source.prompt_id)
        self._metadata.notifications += (
            (engine_token, LeaseRenewal(prompt_ids))
            for engine_token, prompt_ids in by_producer.items()
            if engine_token
        )

    def _give_up(self, request_id: str) -> None:
        if entry := self._waiting.pop(request_id, None):
            self._release(entry.source)

    def _release(self, source: KVSource) -> None:
        if source.engine_token:
            release = Release(source.prompt_id, source.may_wait)
            self._metadata.notifications.append((source.engine_token, release))
