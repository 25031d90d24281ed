"""Reads a prefix's entries from a KV store, verifies them, and joins them into KV chunks."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.messages import KVChunk, Sharding
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.store.interface import EntryName, Store, all_shards, canonical_shard
from vllm_piton.kv_transfer.store.segments import Segments
from vllm_piton.parallel.context.partition import KVShard

# One `get` fetches the entries of this many KV chunks.
_CHUNKS_PER_GET = 5


class _Fetched(NamedTuple):
    segment: KVChunk
    # By KV head.
    names: list[EntryName]
    values: list[wire.Bytes]


class StoreLoader:
    """Fills one `RecvStream` from a store."""

    def __init__(self, store: Store, segments: Segments, stream: RecvStream) -> None:
        self._store, self._segments, self._stream = store, segments, stream

    def wanted(self, stored_as: Sharding) -> list[list[KVChunk]]:
        """Return the segments that the stream needs, by layer and shard."""
        kv_cache, size = self._segments.kv_cache, self._segments.size
        shards = all_shards(stored_as)
        if (local_shard := canonical_shard(kv_cache.shard)) in shards:
            shards = [local_shard]
        return [
            self._segments.split(KVChunk(replace(part, start=part.start // size * size), [shard]))
            for part in self._stream.slices
            for shard in ([KVShard()] if part.layer in kv_cache.unsharded_layers else shards)
        ]

    def load_all(self) -> None:
        """Load a prefix that a lookup has found, or raise TransferError."""
        for segments in self.wanted(self._stream.source.shard):
            while segments:
                if not (num_loaded := self.load_some(segments)):
                    raise TransferError("the store has lost a part of it")
                segments = segments[num_loaded:]

    def load_some(self, segments: Sequence[KVChunk]) -> int:
        """Load some of the first segments of a layer, up to a missing one, and return how many.

        Raises TransferError for a damaged entry.
        """
        part = segments[0].part
        head_bytes = self._segments.kv_cache.layer_of(part).head_bytes
        segment_bytes = len(part.heads) * self._segments.size * head_bytes
        per_chunk = max(1, wire.MAX_PAYLOAD_BYTES // segment_bytes)
        fetched = self._fetch(segments[: per_chunk * _CHUNKS_PER_GET])
        for at in range(0, len(fetched), per_chunk):
            self._put_chunk(fetched[at : at + per_chunk])
        return len(fetched)

    def _fetch(self, segments: Sequence[KVChunk]) -> list[_Fetched]:
        """Return the first segments, up to one that lacks an entry."""
        source = self._stream.source
        names = [self._segments.entry_names(x, source.prefix_hashes) for x in segments]
        all_names = [name for heads in names for name in heads]
        pairs = zip(all_names, self._store.get(all_names), strict=True)
        found = {name: value for name, value in pairs if value is not None}
        # The store has listed them, unless their prompt is still in prefill.
        if len(found) < len(all_names) and source.engine_token is None:
            self._store.discard([name for name in all_names if name not in found])
        whole = takewhile(lambda x: found.keys() >= set(x[1]), zip(segments, names, strict=True))
        return [_Fetched(x, heads, [found[name] for name in heads]) for x, heads in whole]

    def _put_chunk(self, fetched: Sequence[_Fetched]) -> None:
        """Decrypt neighboring segments straight into one KV chunk's payload, and queue it."""
        first, last = fetched[0].segment, fetched[-1].segment
        sizes = [self._segments.payload_bytes(x.segment) for x in fetched]
        payload = rest = np.empty(len(first.part.heads) * sum(sizes), np.uint8).data
        for head in range(len(first.part.heads)):
            for (segment, names, values), size in zip(fetched, sizes, strict=True):
                self._open(names[head], values[head], segment, rest[:size])
                rest = rest[size:]
        self._stream.put(KVChunk(replace(first.part, stop=last.part.stop), first.shards), payload)

    def _open(self, name: EntryName, value: wire.Bytes, segment: KVChunk, into: memoryview) -> None:
        try:
            frame = wire.decode(name.key, value, into)
        except TransferError:
            self._store.discard([name])
            raise TransferError("a frame cannot be decrypted: the store entry is corrupt") from None
        if frame.expect(KVChunk).part.stop != segment.part.stop or frame.payload is not into:
            raise TransferError("the store has another length of it")
