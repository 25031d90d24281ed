"""The `datasystem` KV transport, through an openYuanrong store.

The producer stores every prompt's KV cache, and the consumer loads what it lacks. A store entry is
one KV head of one layer for one segment of a prompt. So a server with any parallel layout can read
it, for any prompt with the same prefix.
"""

import logging
import secrets
import time
from contextlib import suppress
from importlib.util import find_spec
from itertools import compress, count
from threading import Event, Thread

from msgspec.structs import replace

from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.messages import (
    Address,
    Directory,
    Heartbeat,
    KVChunk,
    KVSlice,
    Sharding,
)
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.routing import full_model_slices, route_slices
from vllm_piton.kv_transfer.sender import KVSender, PromptInfo, SendStream, StallDetector
from vllm_piton.kv_transfer.store import EntryNames, Store, all_shards, canonical_shard
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.kv_transfer.wire import Frame
from vllm_piton.parallel.context.partition import KVShard

# Only a subprocess imports `yr`: its glog library has the name of MindSpore's, but other symbols.
if not find_spec("yr"):
    raise ModuleNotFoundError("No module named 'yr'")

_HEARTBEAT_SECONDS, _POLL_SECONDS = 0.25, 0.01
_logger = logging.getLogger("vllm.piton")


class DatasystemTransport:
    """A `Transport` on which the servers never connect to each other, only to the store."""

    _sender: KVSender
    # What this rank stores of each prompt. Of several ranks with the same KV head, the first does.
    _slices_to_store: list[KVSlice]

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._store = endpoint, Store(endpoint.settings)
        self._names = EntryNames.for_model(endpoint.secret, endpoint.fingerprint)
        self._closed = Event()
        try:
            self._store.exist([bytes(32)])
        except TransferError as error:
            self._store.close()
            raise StartupError(
                f"The KV connector cannot connect: {error}. Start it with dscli, or set `store` in "
                "kv_connector_extra_config to its address."
            ) from None

    def listen(self, sender: KVSender) -> Address:
        """Return a random id in place of an address. The first rank's id names the heartbeat."""
        self._sender = sender
        return secrets.token_hex(16), 0

    def serve(self, directory: Directory) -> None:
        """Work out what this rank stores, and on the first rank start writing heartbeats."""
        by_rank = route_slices(full_model_slices(directory.ranks, 0), directory.ranks, 0)
        self._slices_to_store = by_rank.get(self._endpoint.rank, [])
        if self._endpoint.rank == 0:
            Thread(
                target=self._write_heartbeats, args=[directory], name="piton-beat", daemon=True
            ).start()

    def push(self, prompt: PromptInfo) -> SendStream:
        """Start storing this rank's slices of a prompt, and return the stream that feeds them."""
        slices = [replace(part, stop=prompt.num_tokens) for part in self._slices_to_store]
        stream = SendStream(prompt.prompt_id, slices, segment_size=self._endpoint.segment_size)
        if slices:
            Thread(target=self._put, args=[prompt, stream], name="piton-put", daemon=True).start()
        return stream

    def receive(self, stream: RecvStream) -> None:
        """Load a stream's slices from the store, polling for those that are still in prefill."""
        source, segment_size = stream.source, self._endpoint.segment_size
        producer = (
            None
            if source.engine_token is None
            else _ProducerMonitor(self._endpoint, self._store, stream)
        )
        shards = all_shards(producer.shard if producer else source.shard)
        if (local_shard := canonical_shard(self._endpoint.kv_cache.shard)) in shards:
            shards = [local_shard]
        unsharded = self._endpoint.kv_cache.unsharded_layers
        pending = [
            KVChunk(replace(part, start=part.start - part.start % segment_size), [shard])
            for part in stream.slices
            for shard in ([KVShard()] if part.layer in unsharded else shards)
        ]
        while pending:
            if (remaining := self._load_next_segments(pending, stream)) == pending:
                if not producer:
                    raise TransferError("the store has evicted a part of it")
                producer.wait()
            elif producer:
                producer.stall_detector.reset()
            pending = remaining

    def notify(self, engine_token: str, message: object) -> None:
        """Do nothing: the producer holds no blocks once a prompt is stored."""

    def close(self) -> None:
        """Stop the heartbeats and disconnect from the store."""
        self._closed.set()
        self._store.close()

    def _entry_names(self, chunk: KVChunk, prefix_hashes: list[bytes]) -> list[bytes]:
        """Return the entry name of each KV head, for the chunk's first segment."""
        part = chunk.part
        prefix_hash = prefix_hashes[part.start // self._endpoint.segment_size]
        return [
            self._names.entry_name(prefix_hash, part.layer, head, chunk.shards[0])
            for head in part.heads
        ]

    def _split_first_segment(self, chunk: KVChunk) -> tuple[KVChunk, list[KVChunk]]:
        """Return the chunk's first segment, and a list with the rest, if there is any."""
        part = chunk.part
        edge = min(part.stop, part.start + self._endpoint.segment_size)
        first, rest = replace(part, stop=edge), replace(part, start=edge)
        return KVChunk(first, chunk.shards), [KVChunk(rest, chunk.shards)] * (edge < part.stop)

    def _load_next_segments(self, pending: list[KVChunk], stream: RecvStream) -> list[KVChunk]:
        """Load the first segment of each pending chunk, if it is stored. Return what remains."""
        names_by_chunk = [self._entry_names(c, stream.source.prefix_hashes) for c in pending]
        all_names = [name for names in names_by_chunk for name in names]
        stored, remaining = set(compress(all_names, self._store.exist(all_names))), []
        for chunk, names in zip(pending, names_by_chunk, strict=True):
            values = self._store.get(names) if stored.issuperset(names) else [None]
            frames = [wire.decode(n, v) for n, v in zip(names, values, strict=False) if v]
            if len(frames) < len(names):
                remaining.append(chunk)
                continue
            first, rest = self._split_first_segment(chunk)
            stream.put(first, b"".join(frame.payload for frame in frames))
            remaining += rest
        return remaining

    def _put(self, prompt: PromptInfo, stream: SendStream) -> None:
        try:
            while isinstance(chunk := (frame := stream.frames.get()).message, KVChunk):
                self._store.put(self._encode_entries(chunk, frame.payload, prompt.prefix_hashes))
        except TransferError as error:
            _logger.warning("Piton could not store a prompt's KV cache: %s.", str(error))
        finally:
            stream.is_closed = True

    def _encode_entries(
        self, chunk: KVChunk, payload: wire.Bytes, prefix_hashes: list[bytes]
    ) -> dict[bytes, bytes]:
        """Split a KV chunk by segment and KV head into encrypted store entries, by name."""
        head_bytes = self._endpoint.kv_cache.layer_of(chunk.part).head_bytes
        entries, rest, offset = {}, [chunk], 0
        while rest:
            segment, rest = self._split_first_segment(rest[0])
            size = len(self._endpoint.kv_cache.entry_positions(segment)) * head_bytes
            for index, name in enumerate(self._entry_names(segment, prefix_hashes)):
                start = offset + index * len(payload) // len(chunk.part.heads)
                head = segment.part.heads[index]
                one_head = KVChunk(
                    replace(segment.part, first_head=head, last_head=head), segment.shards
                )
                entries[name] = wire.encode(name, Frame(one_head, payload[start : start + size]))
            offset += size
        return entries

    def _write_heartbeats(self, directory: Directory) -> None:
        name = _heartbeat_name(self._endpoint, directory.ranks[0].address)
        for index in count():
            heartbeat = Heartbeat(index, directory, self._sender.status())
            with suppress(TransferError):
                self._store.put({name: wire.encode(name, Frame(heartbeat))})
            if self._closed.wait(_HEARTBEAT_SECONDS):
                return


def _heartbeat_name(endpoint: Endpoint, engine: Address) -> bytes:
    return endpoint.secret.derive_key(b"beat", engine[0].encode())


class _ProducerMonitor:
    """Reads a producer's heartbeats, to tell whether it will ever finish a prompt."""

    def __init__(self, endpoint: Endpoint, store: Store, stream: RecvStream) -> None:
        self._endpoint, self._store, self._stream = endpoint, store, stream
        engine_token = endpoint.secret.open_engine_token(
            stream.source.engine_token or "", endpoint.settings.transport
        )
        self._name = _heartbeat_name(endpoint, engine_token.address)
        self._last = self._read_heartbeat()
        endpoint.fingerprint.require_same(self._last.directory.fingerprint)
        self.shard: Sharding = self._last.directory.ranks[0].shard
        self.stall_detector = StallDetector(stream.source.prompt_id, endpoint.settings.timeout)

    def wait(self) -> None:
        """Sleep for a poll interval. Raises TransferError if the load is over or has stalled."""
        time.sleep(_POLL_SECONDS)
        self._stream.require_open()
        if (heartbeat := self._read_heartbeat()).count != self._last.count:
            self._last = heartbeat
            self._stream.mark_alive()
            self.stall_detector.check(heartbeat.status)

    def _read_heartbeat(self) -> Heartbeat:
        (value,) = self._store.get([self._name])
        if value is None:
            raise TransferError("the prefill server has no heartbeat in this server's store")
        return wire.decode(self._name, value).expect(Heartbeat)
