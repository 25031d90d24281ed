"""Maps the KV chunks of one rank to the store entries that hold them."""

from collections.abc import Sequence

from msgspec.structs import replace

from vllm_piton.kv_transfer.messages import KVChunk
from vllm_piton.kv_transfer.store.interface import EntryName, EntryNames
from vllm_piton.kv_transfer.transport import Endpoint


class Segments:
    """Splits KV chunks into segments, each of which has an entry for each of its KV heads."""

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

    def entry_names(self, segment: KVChunk, prefix_hashes: Sequence[bytes]) -> list[EntryName]:
        """Return the entry name of each KV head of a segment."""
        part, shard = segment.part, segment.shards[0]
        prefix_hash = prefix_hashes[part.start // self.size]
        return [self._names.entry_name(prefix_hash, part.layer, head, shard) for head in part.heads]

    def payload_bytes(self, segment: KVChunk) -> int:
        """Return the bytes of KV cache in each of a segment's entries."""
        head_bytes = self.kv_cache.layer_of(segment.part).head_bytes
        return len(self.kv_cache.entry_positions(segment)) * head_bytes
