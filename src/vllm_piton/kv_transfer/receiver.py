"""The KV connector's receive path: loads prompts' KV cache on one rank of a consumer.

Transport threads receive KV chunks, and stage them for an asynchronous device. Only the
step thread launches a write to the KV cache, so a late chunk can never land in a block that has
been given to another request, and every later step sees a finished load.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Full, Queue
from threading import Event, Lock, Thread
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from vllm_piton.batch.request import BlockIds
from vllm_piton.devices.interface.kv_transfer import PendingWrite, StagedWrite, no_wait
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.chunks import RankKVCache, shard_mask
from vllm_piton.kv_transfer.layer_bytes import SSMLayer
from vllm_piton.kv_transfer.messages import UNSHARDED, KVChunk, KVSlice, Sharding
from vllm_piton.kv_transfer.staging import StagingLimit
from vllm_piton.kv_transfer.wire import Bytes

# For one request, and in pinned memory for all requests together.
_MAX_QUEUED_CHUNKS, _MAX_STAGED_CHUNKS = 16, 128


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


class _StagedChunk(NamedTuple):
    layer: int
    # How many of the layer's missing pairs of a head and an entry it has.
    num_new: int
    write: StagedWrite | None


class _QueuedChunk(NamedTuple):
    num_bytes: int
    # Returns the staged chunk, on the step thread. A synchronous device stages it only then.
    staged: Callable[[], _StagedChunk]


class RecvStream:
    """The queue of one request's KV chunks, from transport threads to the step thread."""

    def __init__(
        self,
        source: KVSource,
        slices: list[KVSlice],
        stager: "_Stager",
        limit: StagingLimit | None,
        has_news: Event,
    ) -> None:
        """With a `limit`, the transport threads stage the chunks. Each chunk sets `has_news`."""
        self.source, self.slices = source, slices
        self._stager, self._limit, self._has_news = stager, limit, has_news
        self.chunks: Queue[_QueuedChunk] = Queue(_MAX_QUEUED_CHUNKS)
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
        self.put_lazily(chunk, len(payload), lambda: payload)

    def put_lazily(self, chunk: KVChunk, num_bytes: int, payload: Callable[[], Bytes]) -> None:
        """Like `put`, but the thread that stages the chunk makes its payload, or raises.

        The payload is then still in that core's cache. Making it must not wait for anything.
        """
        if not self._limit:
            self._enqueue(_QueuedChunk(num_bytes, lambda: self._stager.stage(chunk, payload())))
            return
        self._stager.attach_thread()
        self._limit.acquire(self.mark_alive)
        try:
            staged = self._stager.stage(chunk, payload())
            self._enqueue(_QueuedChunk(num_bytes, lambda: staged))
        except BaseException:
            self.release()
            raise
        # The step thread may have closed the stream just before the chunk was queued.
        if self.is_closed:
            self.close()

    def release(self, pending: PendingWrite = no_wait) -> None:
        """Record that a chunk is out of the queue, and needs no memory after `pending`."""
        if self._limit:
            self._limit.release(pending)

    def close(self) -> None:
        """End the load, and drop the chunks that are not written."""
        self.is_closed = True
        with suppress(Empty):
            while self.chunks.get_nowait():
                self.release()

    def fail(self, error: Exception) -> None:
        """Mark the load as failed. The first cause is the one that is reported."""
        self.failure = self.failure or str(error) or type(error).__name__

    def _enqueue(self, chunk: _QueuedChunk) -> None:
        while True:
            self.mark_alive()
            with suppress(Full):
                self.chunks.put(chunk, timeout=0.2)
                return self._has_news.set()


class RecvTransport(Protocol):
    """The part of a `Transport` that `KVReceiver` uses."""

    def receive(self, stream: RecvStream) -> None:
        """Put all of a stream's KV chunks into it, or raise."""


class _Stager:
    """Stages the heads and tokens of one request that no earlier KV chunk had, on any thread."""

    def __init__(self, request: RecvRequest, kv_cache: RankKVCache, slices: list[KVSlice]) -> None:
        self._request, self._kv_cache, self._lock = request, kv_cache, Lock()
        # For each layer that has entries to load, a mask `[num_heads, num_tokens]`.
        self.wanted: dict[int, np.ndarray] = {}
        positions = np.arange(request.stop)
        for part, layer in zip(slices, map(kv_cache.layer_of, slices), strict=True):
            mask = shard_mask(layer.shard, positions) & layer.has_entry(positions, request.stop)
            if (mask := mask & (positions >= part.start)).any():
                self.wanted[part.layer] = np.tile(mask, (len(part.heads), 1))
        self.attach_thread = kv_cache.device.kv_transfer.attach_thread

    def stage(self, chunk: KVChunk, payload: Bytes) -> _StagedChunk:
        """Unpack the entries of a KV chunk that are still wanted, and tick them off."""
        part = chunk.part
        if part.stop > self._request.stop:
            raise TransferError(f"{part} was not requested")
        if (wanted := self.wanted.get(part.layer)) is None:
            return _StagedChunk(part.layer, 0, None)
        heads = self._kv_cache.layer_of(part).local_heads(part)
        positions = self._kv_cache.entry_positions(chunk)
        # A slice is many times as fast as an array of indices.
        is_dense = len(positions) == part.stop - part.start
        tokens = slice(part.start, part.stop) if is_dense else positions
        with self._lock:
            is_new = wanted[heads, tokens].copy()
            wanted[heads, tokens] = False
        # The mask keeps writes out of prefix cache blocks, which other requests read.
        mask = np.asarray(is_new.any(0))
        write = self._kv_cache.stage(chunk, payload, self._request.block_ids, mask)
        return _StagedChunk(part.layer, int(np.count_nonzero(is_new)), write)


class _Load:
    """Tracks how much of one request is still missing from this rank's KV cache."""

    def __init__(
        self,
        request: RecvRequest,
        kv_cache: RankKVCache,
        limit: StagingLimit | None,
        has_news: Event,
    ) -> None:
        slices = [
            KVSlice(index, layer.heads[0], layer.heads[-1], start, request.stop)
            for index, layer in kv_cache.layers.items()
            if (start := request.starts[layer.group]) < request.stop
        ]
        slices = [
            replace(x, start=x.stop - 1) if isinstance(kv_cache.layer_of(x), SSMLayer) else x
            for x in slices
        ]
        stager = _Stager(request, kv_cache, slices)
        self.stream = RecvStream(request.source, slices, stager, limit, has_news)
        # For each incomplete layer, the number of pairs of a head and an entry to be written.
        self.missing = {layer: np.count_nonzero(mask) for layer, mask in stager.wanted.items()}

    def write(self, chunk: _QueuedChunk) -> None:
        """Launch the write of a KV chunk from the stream's queue, and count its entries off."""
        layer, num_new, write = chunk.staged()
        self.stream.release(write() if write else no_wait)
        if num_new:
            self.missing[layer] -= num_new
            if not self.missing[layer]:
                del self.missing[layer]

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
        is_asynchronous = kv_cache.device.copies.is_asynchronous
        self._limit = StagingLimit(_MAX_STAGED_CHUNKS) if is_asynchronous else None
        self._has_news = Event()

    def start(self, request_id: str, request: RecvRequest) -> None:
        """Start receiving a request's KV cache, on a new thread."""
        load = self._loads[request_id] = _Load(request, self._kv_cache, self._limit, self._has_news)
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
                chunk = stream.chunks.get()
                self._received_bytes += chunk.num_bytes
                try:
                    load.write(chunk)
                except TransferError as error:
                    stream.fail(error)
                stream.last_activity = time.monotonic()
                has_time = stream.last_activity < deadline
            if not load.missing:
                self._finish(request_id, None)
            elif cause := load.failure_cause(self._timeout):
                self._finish(request_id, cause)

    def await_chunks(self, seconds: float) -> None:
        """Like `write_chunks`, but wait for more chunks until a load ends or the time is up."""
        deadline = time.monotonic() + seconds
        while self._loads and not self._finished and (left := deadline - time.monotonic()) > 0:
            self._has_news.clear()
            self.write_chunks(left)
            if not self._finished:
                self._has_news.wait(deadline - time.monotonic())

    def take_finished(self) -> dict[str, str | None]:
        """Return the loads that ended since the last call: by request id, the failure or None."""
        finished, self._finished = self._finished, {}
        return finished

    def take_received_bytes(self) -> int:
        """Return the payload bytes received since the last call."""
        count, self._received_bytes = self._received_bytes, 0
        return count

    def _finish(self, request_id: str, cause: str | None) -> None:
        self._loads.pop(request_id).stream.close()
        self._finished[request_id] = cause

    def _receive(self, stream: RecvStream) -> None:
        try:
            self._transport.receive(stream)
        except Exception as error:
            stream.fail(error)
        stream.is_transport_done = True
