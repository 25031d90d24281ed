"""The decode side of one rank: the prompts that it waits for.

Other threads receive and verify parcels. Only the thread that runs the steps writes them to the
cache, so none can land in a block that has another owner by then.
"""

import time
from contextlib import suppress
from queue import Full, Queue
from threading import Thread
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from vllm_piton.batch.request import BlockIds
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.chunks import RankKVCache, holds
from vllm_piton.kv_transfer.layer_bytes import SSMLayer
from vllm_piton.kv_transfer.messages import UNSHARDED, KVSlice, Parcel, Sharding
from vllm_piton.kv_transfer.wire import Bytes

_AHEAD = 16


class KVSource(NamedTuple):
    """Where a prompt comes from."""

    key: bytes
    digests: list[bytes]
    # The prefill engine's card, as the request gave it. None for what a store has already.
    card: str | None
    may_wait: bool = False
    # How that was sharded.
    shard: Sharding = UNSHARDED


class RecvRequest(NamedTuple):
    source: KVSource
    blocks: BlockIds
    # For each group, the first token that this server lacks.
    starts: list[int]
    stop: int


class RecvStream:
    """One order, as the threads that fetch it see it."""

    def __init__(self, source: KVSource, slices: list[KVSlice]) -> None:
        self.source, self.slices = source, slices
        self.parcels: Queue[tuple[Parcel, Bytes]] = Queue(_AHEAD)
        self.last_heard = time.monotonic()
        self.failure: str | None = None
        self.is_fetched = self.is_closed = False

    def require_wanted(self) -> None:
        if self.is_closed or self.failure:
            raise TransferError("it is no longer wanted")

    def heard(self) -> None:
        self.require_wanted()
        self.last_heard = time.monotonic()

    def put(self, parcel: Parcel, payload: Bytes) -> None:
        while True:
            self.heard()
            with suppress(Full):
                return self.parcels.put((parcel, payload), timeout=0.2)

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or str(error) or type(error).__name__


class Fetcher(Protocol):
    def fetch(self, delivery: RecvStream) -> None: ...


class _Load:
    def __init__(self, order: RecvRequest, cache: RankKVCache) -> None:
        self._order, self._cache = order, cache
        slices = [
            KVSlice(number, layer.heads[0], layer.heads[-1], start, order.stop)
            for number, layer in cache.layers.items()
            if (start := order.starts[layer.group]) < order.stop
        ]
        slices = [
            replace(x, start=x.stop - 1) if isinstance(cache.layer_of(x), SSMLayer) else x
            for x in slices
        ]
        self.delivery = RecvStream(order.source, slices)
        # For each layer that is not whole yet, [heads, tokens].
        self.missing: dict[int, np.ndarray] = {}
        positions = np.arange(order.stop)
        for part, layer in zip(slices, map(cache.layer_of, slices), strict=True):
            own = holds(layer.shard, positions) & layer.has_entry(positions, order.stop)
            if (own := own & (positions >= part.start)).any():
                self.missing[part.layer] = np.tile(own, (len(part.heads), 1))

    def write(self, parcel: Parcel, payload: Bytes) -> None:
        part = parcel.part
        if part.stop > self._order.stop:
            raise TransferError(f"{part} was not asked for")
        if (missing := self.missing.get(part.layer)) is None:
            return
        heads, positions = self._cache.layer_of(part).own(part), self._cache.entries_in(parcel)
        # So never into a block of the prefix cache, which other requests read.
        chosen = np.asarray(missing[heads, positions].any(0))
        self._cache.write(parcel, payload, self._order.blocks, chosen)
        missing[heads, positions] = False
        if not missing.any():
            del self.missing[part.layer]

    def why_hopeless(self, timeout: float) -> str | None:
        """For one that is not whole."""
        own = self.delivery
        # Before the queue, since another thread may put its last parcel and end in between.
        is_fetched, is_silent = own.is_fetched, time.monotonic() - own.last_heard > timeout
        if own.failure or not own.parcels.empty():
            return own.failure
        if is_fetched:
            return f"layer {min(self.missing)} is incomplete"
        return f"nothing has come for {timeout:g} s" if is_silent else None


class KVReceiver:
    def __init__(self, cache: RankKVCache, fetcher: Fetcher, timeout: float) -> None:
        self._cache, self._fetcher, self._timeout = cache, fetcher, timeout
        self._loads: dict[str, _Load] = {}
        self._outcomes: dict[str, str | None] = {}
        self._received_bytes = 0

    def start(self, name: str, order: RecvRequest) -> None:
        load = self._loads[name] = _Load(order, self._cache)
        Thread(target=self._fetch, args=[load.delivery], name="piton-fetch", daemon=True).start()

    def cancel(self, name: str) -> None:
        if name in self._loads:
            self._close(name, None)

    def close(self) -> None:
        for name in list(self._loads):
            self.cancel(name)

    def write_chunks(self, seconds: float) -> None:
        """Writes what has come, the oldest request's first, and one parcel at least."""
        deadline, has_time = time.monotonic() + seconds, True
        for name, load in list(self._loads.items()):
            delivery = load.delivery
            while has_time and not delivery.failure and not delivery.parcels.empty():
                parcel, payload = delivery.parcels.get()
                self._received_bytes += len(payload)
                try:
                    load.write(parcel, payload)
                except TransferError as error:
                    delivery.fail(error)
                delivery.last_heard = time.monotonic()
                has_time = delivery.last_heard < deadline
            if not load.missing:
                self._close(name, None)
            elif cause := load.why_hopeless(self._timeout):
                self._close(name, cause)

    def take_finished(self) -> dict[str, str | None]:
        """Each load that is over, with the cause if it has failed."""
        outcomes, self._outcomes = self._outcomes, {}
        return outcomes

    def take_bytes(self) -> int:
        count, self._received_bytes = self._received_bytes, 0
        return count

    def _close(self, name: str, cause: str | None) -> None:
        self._loads.pop(name).delivery.is_closed = True
        self._outcomes[name] = cause

    def _fetch(self, delivery: RecvStream) -> None:
        try:
            self._fetcher.fetch(delivery)
        except Exception as error:
            delivery.fail(error)
        delivery.is_fetched = True
