"""Reads a prefix's entries from a KV store, verifies them, and joins them into KV chunks."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice, takewhile
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.messages import KVChunk, KVSlice, Sharding
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.store.daemons import DaemonPool
from vllm_piton.kv_transfer.store.interface import EntryName, all_shards, canonical_shard
from vllm_piton.kv_transfer.store.segments import Segments
from vllm_piton.kv_transfer.store.tiers import TieredStore
from vllm_piton.parallel.context.partition import KVShard

# One `get` fetches up to this much, or one segment.
_GET_BYTES = 5 * wire.MAX_PAYLOAD_BYTES
# So many threads fetch ahead, so that a disk stays busy while entries are named and decrypted.
_NUM_FETCHERS = 3
# Even two cores compute a small model's KV cache several times as fast.
_MIN_BYTES_PER_SECOND = 4 << 20


class _Fetched(NamedTuple):
    segment: KVChunk
    # By group of KV heads.
    names: list[EntryName]
    values: list[wire.Bytes]


class StoreLoader:
    """Fills one `RecvStream` from a store. A damaged entry fails it."""

    def __init__(
        self, store: TieredStore, segments: Segments, stream: RecvStream, stored_as: Sharding
    ) -> None:
        self._store, self._segments, self._stream = store, segments, stream
        kv_cache, size, shards = segments.kv_cache, segments.size, all_shards(stored_as)
        if (local_shard := canonical_shard(kv_cache.shard)) in shards:
            shards = [local_shard]
        # The segments that the stream needs, by layer and shard.
        self.wanted = [
            segments.split(KVChunk(replace(part, start=part.start // size * size), [shard]))
            for part in stream.slices
            for shard in ([KVShard()] if part.layer in kv_cache.unsharded_layers else shards)
        ]

    def load_all(self, timeout: float) -> None:
        """Load a prefix that a lookup has found, or raise TransferError.

        That is also raised once the store has fallen `timeout` seconds behind the lowest rate.
        """
        batches = [batch for segments in self.wanted for batch in self._batches(segments)]
        with closing(DaemonPool(_NUM_FETCHERS, "piton-get")) as pool:
            fetches = (pool.submit(partial(self._fetch, batch)) for batch in batches)
            ahead = deque(islice(fetches, _NUM_FETCHERS))
            for batch in batches:
                began, fetched = time.monotonic(), ahead.popleft().result()
                if len(fetched) < len(batch):
                    self._discard_all()
                    raise TransferError("the store has lost a part of it")
                num_bytes = sum(len(value) for x in fetched for value in x.values)
                timeout += num_bytes / _MIN_BYTES_PER_SECOND - (time.monotonic() - began)
                if timeout < 0:
                    raise TransferError("the store is too slow")
                ahead += islice(fetches, 1)
                self._put_chunks(fetched)

    def load_some(self, segments: Sequence[KVChunk]) -> int:
        """Load some of the first segments of a layer, up to a missing one, and return how many."""
        if fetched := self._fetch(self._batches(segments)[0]):
            self._put_chunks(fetched)
        return len(fetched)

    def _batches(self, segments: Sequence[KVChunk]) -> list[Sequence[KVChunk]]:
        """Split a layer's segments into those of one `get` each."""
        size = self._count_within(_GET_BYTES, segments[0].part)
        return [segments[at : at + size] for at in range(0, len(segments), size)]

    def _put_chunks(self, fetched: Sequence[_Fetched]) -> None:
        size = self._count_within(wire.MAX_PAYLOAD_BYTES, fetched[0].segment.part)
        for at in range(0, len(fetched), size):
            self._put_chunk(fetched[at : at + size])

    def _count_within(self, num_bytes: int, part: KVSlice) -> int:
        """Return how many segments like `part` fit in `num_bytes`, but at least one."""
        head_bytes = self._segments.kv_cache.layer_of(part).head_bytes
        return max(1, num_bytes // (len(part.heads) * self._segments.size * head_bytes))

    def _fetch(self, segments: Sequence[KVChunk]) -> list[_Fetched]:
        """Return the first segments, up to one that lacks an entry."""
        names = self._segments.entry_names(segments, self._stream.source.prefix_hashes)
        all_names = [name for heads in names for name in heads]
        pairs = zip(all_names, self._store.get(all_names), strict=True)
        found = {name: value for name, value in pairs if value is not None}
        whole = takewhile(lambda x: found.keys() >= set(x[1]), zip(segments, names, strict=True))
        return [_Fetched(x, heads, [found[name] for name in heads]) for x, heads in whole]

    def _put_chunk(self, fetched: Sequence[_Fetched]) -> None:
        """Queue neighboring segments as one KV chunk."""
        first, last = fetched[0].segment, fetched[-1].segment
        chunk = KVChunk(replace(first.part, stop=last.part.stop), first.shards)
        sizes, num_groups = self._segments.payload_bytes(chunk), len(fetched[0].names)
        num_bytes = num_groups * sum(sizes)

        def decrypt() -> wire.Bytes:
            payload = rest = np.empty(num_bytes, np.uint8).data
            for group in range(num_groups):
                for (segment, names, values), size in zip(fetched, sizes, strict=True):
                    self._open(names[group], values[group], segment, rest[:size])
                    rest = rest[size:]
            return payload

        self._stream.put_lazily(chunk, num_bytes, decrypt)

    def _discard_all(self) -> None:
        """Have the whole prefix written again. More of it may be damaged than has been read."""
        hashes = self._stream.source.prefix_hashes
        by_segment = chain(*(self._segments.entry_names(x, hashes) for x in self.wanted))
        self._store.discard_soon(list(chain(*by_segment)))

    def _open(self, name: EntryName, value: wire.Bytes, segment: KVChunk, into: memoryview) -> None:
        try:
            frame = wire.decode(name.key, value, into, max_bytes=len(value))
        except TransferError:
            self._discard_all()
            raise TransferError("a frame cannot be decrypted: the store entry is corrupt") from None
        if frame.expect(KVChunk).part.stop != segment.part.stop or frame.payload is not into:
            raise TransferError("the store has another length of it")
