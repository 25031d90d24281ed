"""Maps the KV chunks of one rank to the store entries that hold them."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from vllm_piton.kv_transfer.messages import KVChunk, KVSlice
from vllm_piton.kv_transfer.store.interface import EntryName, EntryNames, head_groups
from vllm_piton.kv_transfer.transport import Endpoint


class Segments:
    """Splits KV chunks into segments, each of which has an entry for each group of KV heads."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.kv_cache, self.size = endpoint.kv_cache, endpoint.segment_size
        self._names = EntryNames.for_model(endpoint.secret, endpoint.fingerprint)

    def split(self, chunk: KVChunk) -> list[KVChunk]:
        """Return the segments of a KV chunk that starts at the edge of one."""
        part, size = chunk.part, self.size
        return [
            KVChunk(replace(part, start=start, stop=min(part.stop, start + size)), chunk.shards)
            for start in range(part.start, part.stop, size)
        ]

    def head_groups(self, part: KVSlice) -> list[range]:
        """Return the KV heads of each of a segment's entries."""
        return head_groups(part.heads, self.kv_cache.joins_heads)

    def entry_names(
        self, segments: Sequence[KVChunk], prefix_hashes: Sequence[bytes]
    ) -> list[list[EntryName]]:
        """Return the names of the entries of each of some segments from one `split`."""
        part, shard = segments[0].part, segments[0].shards[0]
        hashes = [prefix_hashes[x.part.start // self.size] for x in segments]
        return self._names.entry_names(hashes, part.layer, self.head_groups(part), shard)

    def payload_bytes(self, chunk: KVChunk) -> list[int]:
        """Return the bytes of KV cache in an entry, for each segment of a KV chunk."""
        part, positions = chunk.part, self.kv_cache.entry_positions(chunk)
        num_segments = len(range(part.start, part.stop, self.size))
        counts = np.bincount((positions - part.start) // self.size, minlength=num_segments)
        num_heads = len(self.head_groups(part)[0])
        return (counts * num_heads * self.kv_cache.layer_of(part).head_bytes).tolist()
