"""The KV transport through a store: it writes each published prefix, and loads any stored one."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import islice
from queue import Empty
from threading import Lock, Thread, current_thread

from msgspec.structs import replace

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.layer_bytes import SSMLayer
from vllm_piton.kv_transfer.messages import Address, Directory, KVChunk, KVSlice
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.routing import full_model_slices, route_slices
from vllm_piton.kv_transfer.sender import KVSender, PromptInfo, SendStream
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store.interface import EntryName, Store
from vllm_piton.kv_transfer.store.loader import StoreLoader
from vllm_piton.kv_transfer.store.segments import Segments
from vllm_piton.kv_transfer.store.tiers import TieredStore
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.kv_transfer.wire import Frame

# One `put` takes KV chunks until it has this many bytes, or none has come for this long.
_PUT_BYTES, _BATCH_SECONDS = 8 << 20, 0.02
# Each prefix that is being stored has a thread. A store that hangs gets no more than these.
_MAX_WRITERS = 1024
_CLOSE_SECONDS = 5


class StoreTransport:
    """A `Transport` on which the servers never connect to each other, only to a store."""

    # What this rank stores of each prefix. Of several ranks with the same KV head, the first does.
    _slices_to_store: list[KVSlice]

    @staticmethod
    def open_stores(settings: TransferSettings, host: str, is_rank: bool) -> dict[str, Store]:
        """Return a new client of each tier by its name, the fastest first, or raise StartupError.

        The caller is a rank or the scheduler, on the host with the address `host`.
        """
        raise NotImplementedError

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.store = TieredStore(self.open_stores(endpoint.settings, endpoint.address[0], True))
        self._segments = Segments(endpoint)
        # The lock guards these two. A writer claims the segments that it stores, by prefix hash.
        self._writers: set[Thread] = set()
        self._claimed: set[bytes] = set()
        self._lock = Lock()

    def listen(self, sender: KVSender) -> Address:
        """Return no address, since nobody connects to this rank."""
        return "", 0

    def serve(self, directory: Directory) -> None:
        """Work out what this rank stores."""
        by_rank = route_slices(full_model_slices(directory.ranks, 0), directory.ranks, 0)
        self._slices_to_store = by_rank.get(self._endpoint.rank, [])

    def push(self, prompt: PromptInfo) -> SendStream:
        """Start storing this rank's slices of a prefix, and return the stream that feeds them.

        Unless a decode server awaits the prefix, only what the store lacks is read and written.
        """
        slices = [replace(part, stop=prompt.num_tokens) for part in self._slices_to_store]
        stream = SendStream(prompt.prompt_id, slices, segment_size=self._endpoint.segment_size)
        with self._lock:
            if not slices or len(self._writers) >= _MAX_WRITERS:
                stream.is_closed = True
                return stream
            claims = set(prompt.prefix_hashes) - self._claimed - prompt.stored_hashes
            self._claimed |= claims
            stream.lacking = None if prompt.is_awaited else Future()
            arguments = prompt, stream, slices, claims
            thread = Thread(target=self._write, args=arguments, name="piton-put", daemon=True)
            self._writers.add(thread)
        thread.start()
        return stream

    def receive(self, stream: RecvStream) -> None:
        """Load a stream's slices of a prefix that a lookup has found."""
        loader = StoreLoader(self.store, self._segments, stream, stream.source.shard)
        loader.load_all(self._endpoint.settings.timeout)

    def notify(self, engine_token: str, message: object) -> None:
        """Do nothing: the producer holds no blocks once a prompt is stored."""

    def close(self) -> None:
        """Give the writers a few seconds for what is queued, and disconnect from the store."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        with self._lock:
            writers = list(self._writers)
        for thread in writers:
            thread.join(max(0, deadline - time.monotonic()))
        self.store.close()

    def _write(
        self, prompt: PromptInfo, stream: SendStream, slices: list[KVSlice], claims: set[bytes]
    ) -> None:
        try:
            if stream.lacking:
                stream.lacking.set_result(self._lacking(prompt, slices, claims))
            for entries in self._batches(stream, prompt):
                self.store.put(entries)
        except TransferError:
            # The store has logged it.
            pass
        finally:
            with self._lock:
                self._claimed -= claims
                self._writers.discard(current_thread())
            stream.is_closed = True

    def _lacking(
        self, prompt: PromptInfo, slices: list[KVSlice], claims: set[bytes]
    ) -> list[KVSlice]:
        """Return the runs of claimed segments in `slices` for which the store lacks an entry."""
        hashes, size = prompt.prefix_hashes, self._endpoint.segment_size
        candidates, names = list[KVChunk](), list[list[EntryName]]()
        for part in slices:
            layer = self._endpoint.kv_cache.layer_of(part)
            segments = self._segments.split(KVChunk(part, [layer.shard]))
            # A writer of a longer prefix has claimed the last segment, but lacks its SSM state.
            if segments := (
                segments[-1:]
                if isinstance(layer, SSMLayer)
                else [x for x in segments if hashes[x.part.start // size] in claims]
            ):
                candidates += segments
                names += self._segments.entry_names(segments, hashes)
        # What only a slower tier has is written again, and so moves up. That tier skips it.
        is_stored = iter(self.store.exist_by_tier([name for heads in names for name in heads])[0])
        runs: list[KVSlice] = []
        for segment, heads in zip(candidates, names, strict=True):
            part = segment.part
            if all(list(islice(is_stored, len(heads)))):
                continue
            if runs and runs[-1] == replace(part, start=runs[-1].start, stop=part.start):
                part = replace(part, start=runs.pop().start)
            runs.append(part)
        return runs

    def _batches(self, stream: SendStream, prompt: PromptInfo) -> Iterator[dict[EntryName, bytes]]:
        """Yield a stream's entries until it ends, in batches of those that one step has queued.

        A decode server that awaits the prompt gets each KV chunk at once.
        """
        entries, num_bytes = dict[EntryName, bytes](), 0
        while True:
            try:
                chunk, payload = stream.frames.get(timeout=_BATCH_SECONDS if entries else None)
            except Empty:
                num_bytes = _PUT_BYTES
            else:
                if not isinstance(chunk, KVChunk):
                    break
                entries |= self._encode_entries(chunk, payload, prompt.prefix_hashes)
                num_bytes += len(payload)
            if prompt.is_awaited or num_bytes >= _PUT_BYTES:
                yield entries
                entries, num_bytes = {}, 0
        if entries:
            yield entries

    def _encode_entries(
        self, chunk: KVChunk, payload: wire.Bytes, prefix_hashes: Sequence[bytes]
    ) -> dict[EntryName, bytes]:
        """Split a KV chunk by segment and KV heads into encrypted store entries, by name."""
        entries, segments = {}, self._segments.split(chunk)
        names = self._segments.entry_names(segments, prefix_hashes)
        sizes, rest = self._segments.payload_bytes(chunk), memoryview(payload)
        for index, heads in enumerate(self._segments.head_groups(chunk.part)):
            for segment, by_group, size in zip(segments, names, sizes, strict=True):
                part = replace(segment.part, first_head=heads[0], last_head=heads[-1])
                frame, rest = Frame(KVChunk(part, segment.shards), rest[:size]), rest[size:]
                entries[by_group[index]] = wire.encode(by_group[index].key, frame)
        return entries
