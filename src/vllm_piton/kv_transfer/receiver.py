"""The KV connector's receive path: loads prompts' KV cache on one rank of a consumer.

Transport threads receive and decrypt KV chunks. Only the step thread writes them to the KV cache,
so a late chunk can never land in a block that has been given to another request.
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
from vllm_piton.kv_transfer.chunks import RankKVCache, shard_mask
from vllm_piton.kv_transfer.layer_bytes import SSMLayer
from vllm_piton.kv_transfer.messages import UNSHARDED, KVChunk, KVSlice, Sharding
from vllm_piton.kv_transfer.wire import Bytes

_MAX_QUEUED_CHUNKS = 16


class KVSource(NamedTuple):
    """Which prompt's KV cache to load, and from which producer or store."""

    prompt_id: bytes
    prefix_hashes: list[bytes]
    # The request's `remote_engine_id`, not yet verified. None for a prefix found in a store.
    engine_token: str | None
    # True if the prompt may still be on its way to the producer.
    may_wait: bool = False
    # How a prefix found in a store is sharded.
    shard: Sharding = UNSHARDED


class RecvRequest(NamedTuple):
    """The scheduler's instruction to load a prompt's KV cache into the given blocks."""

    source: KVSource
    block_ids: BlockIds
    # For each KV cache group, the first token position to load.
    starts: list[int]
    stop: int


class RecvStream:
    """The queue of one request's KV chunks, from transport threads to the step thread."""

    def __init__(self, source: KVSource, slices: list[KVSlice]) -> None:
        self.source, self.slices = source, slices
        self.chunks: Queue[tuple[KVChunk, Bytes]] = Queue(_MAX_QUEUED_CHUNKS)
        self.last_activity = time.monotonic()
        self.failure: str | None = None
        self.is_transport_done = self.is_closed = False

    def require_open(self) -> None:
        """Raise TransferError if the load has ended, been cancelled or failed."""
        if self.is_closed or self.failure:
            raise TransferError("the load has ended")

    def mark_alive(self) -> None:
        """Restart the stream's timeout. Raises TransferError if the load is over."""
        self.require_open()
        self.last_activity = time.monotonic()

    def put(self, chunk: KVChunk, payload: Bytes) -> None:
        """Queue a KV chunk, waiting for space. Raises TransferError if the load is over."""
        while True:
            self.mark_alive()
            with suppress(Full):
                return self.chunks.put((chunk, payload), timeout=0.2)

    def fail(self, error: Exception) -> None:
        """Mark the load as failed. The first cause is the one that is reported."""
        self.failure = self.failure or str(error) or type(error).__name__


class RecvTransport(Protocol):
    """The part of a `Transport` that `KVReceiver` uses."""

    def receive(self, stream: RecvStream) -> None:
        """Put all of a stream's KV chunks into it, or raise."""


class _Load:
    """Tracks which heads and tokens of one request are still missing from this rank's KV cache."""

    def __init__(self, request: RecvRequest, kv_cache: RankKVCache) -> None:
        self._request, self._kv_cache = request, kv_cache
        slices = [
            KVSlice(index, layer.heads[0], layer.heads[-1], start, request.stop)
            for index, layer in kv_cache.layers.items()
            if (start := request.starts[layer.group]) < request.stop
        ]
        slices = [
            replace(x, start=x.stop - 1) if isinstance(kv_cache.layer_of(x), SSMLayer) else x
            for x in slices
        ]
        self.stream = RecvStream(request.source, slices)
        # For each incomplete layer, a mask `[num_heads, num_tokens]`.
        self.missing: dict[int, np.ndarray] = {}
        positions = np.arange(request.stop)
        for part, layer in zip(slices, map(kv_cache.layer_of, slices), strict=True):
            mask = shard_mask(layer.shard, positions) & layer.has_entry(positions, request.stop)
            if (mask := mask & (positions >= part.start)).any():
                self.missing[part.layer] = np.tile(mask, (len(part.heads), 1))

    def write(self, chunk: KVChunk, payload: Bytes) -> None:
        """Write the entries of a KV chunk that are still missing, and tick them off."""
        part = chunk.part
        if part.stop > self._request.stop:
            raise TransferError(f"{part} was not requested")
        if (missing := self.missing.get(part.layer)) is None:
            return
        heads = self._kv_cache.layer_of(part).local_heads(part)
        positions = self._kv_cache.entry_positions(chunk)
        # The mask keeps writes out of prefix cache blocks, which other requests read.
        mask = np.asarray(missing[heads, positions].any(0))
        self._kv_cache.write(chunk, payload, self._request.block_ids, mask)
        missing[heads, positions] = False
        if not missing.any():
            del self.missing[part.layer]

    def failure_cause(self, timeout: float) -> str | None:
        """Return why this incomplete load cannot finish, or None if it still may."""
        stream = self.stream
        # Read before the queue: a transport thread may put its last chunk and end in between.
        is_done = stream.is_transport_done
        is_silent = time.monotonic() - stream.last_activity > timeout
        if stream.failure or not stream.chunks.empty():
            return stream.failure
        if is_done:
            return f"layer {min(self.missing)} is incomplete"
        return f"nothing was received for {timeout:g} s" if is_silent else None


class KVReceiver:
    """Runs one consumer rank's KV loads. Only the step thread may call it."""

    def __init__(self, kv_cache: RankKVCache, transport: RecvTransport, timeout: float) -> None:
        self._kv_cache, self._transport, self._timeout = kv_cache, transport, timeout
        self._loads: dict[str, _Load] = {}
        self._finished: dict[str, str | None] = {}
        self._received_bytes = 0

    def start(self, request_id: str, request: RecvRequest) -> None:
        """Start receiving a request's KV cache, on a new thread."""
        load = self._loads[request_id] = _Load(request, self._kv_cache)
        Thread(target=self._receive, args=[load.stream], name="piton-recv", daemon=True).start()

    def cancel(self, request_id: str) -> None:
        """Stop a request's load, if it is running. It then counts as finished, with no failure."""
        if request_id in self._loads:
            self._finish(request_id, None)

    def close(self) -> None:
        """Cancel all loads."""
        for request_id in list(self._loads):
            self.cancel(request_id)

    def write_chunks(self, seconds: float) -> None:
        """Write received chunks to the KV cache for about `seconds`, and end finished loads.

        The oldest request goes first, and at least one waiting chunk is written.
        """
        deadline, has_time = time.monotonic() + seconds, True
        for request_id, load in list(self._loads.items()):
            stream = load.stream
            while has_time and not stream.failure and not stream.chunks.empty():
                chunk, payload = stream.chunks.get()
                self._received_bytes += len(payload)
                try:
                    load.write(chunk, payload)
                except TransferError as error:
                    stream.fail(error)
                stream.last_activity = time.monotonic()
                has_time = stream.last_activity < deadline
            if not load.missing:
                self._finish(request_id, None)
            elif cause := load.failure_cause(self._timeout):
                self._finish(request_id, cause)

    def take_finished(self) -> dict[str, str | None]:
        """Return the loads that ended since the last call: by request id, the failure or None."""
        finished, self._finished = self._finished, {}
        return finished

    def take_received_bytes(self) -> int:
        """Return the payload bytes received since the last call."""
        count, self._received_bytes = self._received_bytes, 0
        return count

    def _finish(self, request_id: str, cause: str | None) -> None:
        self._loads.pop(request_id).stream.is_closed = True
        self._finished[request_id] = cause

    def _receive(self, stream: RecvStream) -> None:
        try:
            self._transport.receive(stream)
        except Exception as error:
            stream.fail(error)
        stream.is_transport_done = True
