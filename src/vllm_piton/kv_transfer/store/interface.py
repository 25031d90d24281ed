"""What a KV store must do, and the names of the entries in it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from blake3 import blake3
from msgspec import msgpack

from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.messages import UNSHARDED, Fingerprint, Sharding


class EntryName(NamedTuple):
    """The name of a store entry. It is a secret, since it has the key that encrypts the entry."""

    key: bytes
    # The same for all entries of a segment, which are asked for together.
    prefix_hash: bytes = b""

    @property
    def public(self) -> bytes:
        """A hash of the key, which whoever lists the store may see."""
        return blake3(key=self.key).digest()


class Store(Protocol):
    """A thread-safe map from names to bytes, which may evict or damage any entry at any time.

    A call that fails raises TransferError.
    """

    def put(self, entries: Mapping[EntryName, bytes]) -> int:
        """Store entries, and return how many bytes were written."""

    def get(self, names: Sequence[EntryName]) -> Sequence[wire.Bytes | None]:
        """Return each named entry, or None where it is missing."""

    def exist(self, names: Sequence[EntryName]) -> list[bool]:
        """Return whether each named entry is in the store."""

    def discard(self, names: Sequence[EntryName]) -> None:
        """Remove damaged entries, so that they are written again."""

    def close(self) -> None:
        """Release the store's connection, if it has one."""


class EntryNames(NamedTuple):
    """Derives the names of one model's store entries. Different models share no name."""

    namespace: bytes

    @staticmethod
    def for_model(secret: Secret, fingerprint: Fingerprint) -> "EntryNames":
        """Return the names for this transfer token, model fingerprint and wire version."""
        return EntryNames(secret.derive_key(b"store", msgpack.encode((wire.VERSION, fingerprint))))

    def entry_names(
        self, prefix_hashes: Sequence[bytes], layer: int, groups: Sequence[range], shard: Sharding
    ) -> list[list[EntryName]]:
        """Return a name per group of KV heads, for each segment that a prefix hash ends with."""
        locations = (msgpack.encode((layer, *heads, canonical_shard(shard))) for heads in groups)
        keys = iter(wire.keyed_hashes(self.namespace, prefix_hashes, locations))
        return [[EntryName(next(keys), x) for _ in groups] for x in prefix_hashes]


def head_groups(heads: range, joins_heads: bool) -> list[range]:
    """Return the KV heads of each of a segment's entries, for a rank that has `heads`."""
    return [heads] if joins_heads else [range(head, head + 1) for head in heads]


def canonical_shard(shard: Sharding) -> Sharding:
    """Return `shard`, or `UNSHARDED` if it is the only one and so its interleave has no effect."""
    return shard if shard[1] > 1 else UNSHARDED


def all_shards(shard: Sharding) -> list[Sharding]:
    """Return the shard of every rank in the context-parallel group that `shard` belongs to."""
    return [canonical_shard((rank, *shard[1:])) for rank in range(shard[1])]
