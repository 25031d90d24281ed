"""The messages of the KV transfer protocol, between producer and consumer or in a store.

Tags, field names and field order are all encoded, so a change to any needs a new `wire.VERSION`.
`tag` and `rename` give the encoded name wherever the Python name differs.
"""

from typing import Annotated

from msgspec import Meta, Struct

from vllm_piton.errors import TransferError

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
# A `KVShard` of context parallelism: its rank, the number of shards, and the interleave size.
Sharding = tuple[Count, Positive, Positive]
UNSHARDED: Sharding = 0, 1, 1
Address = tuple[str, int]


class KVSlice(Struct, frozen=True, array_like=True):
    """A range of KV heads and the token positions `[start, stop)`, in one layer's KV cache.

    Layers and heads are numbered in the whole model, whatever the TP and PP sizes.
    """

    layer: Count
    first_head: Count
    last_head: Count
    start: Count
    stop: Count

    @property
    def heads(self) -> range:
        """The KV heads from `first_head` to `last_head`, both included."""
        return range(self.first_head, self.last_head + 1)


class Fingerprint(Struct, frozen=True, rename={"dtype": "type"}):
    """What two servers must have in common to use each other's KV cache."""

    # The hashes of the config and of the weights.
    model: str
    dtype: str
    # The format of each layer's KV cache.
    layout: str

    def require_same(self, other: "Fingerprint") -> None:
        """Raise TransferError, naming the field, if another server's fingerprint differs."""
        for field in self.__struct_fields__:
            if (local := getattr(self, field)) != (remote := getattr(other, field)):
                raise TransferError(
                    f"the servers differ in their {field}: this one has {local!r}, and the other "
                    f"{remote!r}"
                )


class RankInfo(Struct, frozen=True, rename={"unsharded_layers": "whole"}):
    """Which part of every request's KV cache one rank holds, and where that rank listens."""

    shard: Sharding
    # For each of the rank's layers, its first and last KV head.
    heads: dict[Count, tuple[Count, Count]]
    address: Address = ("", 0)
    # The layers of which the rank holds every token, whatever its shard.
    unsharded_layers: frozenset[Count] = frozenset()


class _Message(Struct, tag=True):
    pass


class EngineToken(_Message, tag="Card"):
    """Says how to reach a producer engine. Clients carry it, encrypted, as `remote_engine_id`."""

    transport: str
    # Of the engine's first rank.
    address: Address


class Challenge(_Message):
    """The first message of a handshake, from the producer."""

    nonce: bytes


class Hello(_Message, rename={"fingerprint": "identity"}):
    """The second message of a KV transfer's handshake: the consumer's answer to a `Challenge`."""

    nonce: bytes
    fingerprint: Fingerprint


class Directory(_Message, rename={"fingerprint": "identity"}):
    """Describes an engine and all its ranks. The producer ends a handshake with it."""

    fingerprint: Fingerprint
    ranks: list[RankInfo]


class ReadRequest(_Message, tag="Want", rename={"prompt_id": "key"}):
    """Asks a producer rank for slices of a prompt's KV cache, limited to the tokens of `shard`."""

    prompt_id: bytes
    slices: list[KVSlice]
    shard: Sharding
    # True if the prompt may still be on its way to the producer.
    may_wait: bool


class Release(_Message, rename={"prompt_id": "key"}):
    """Tells the producer that one request no longer needs a prompt's blocks."""

    prompt_id: bytes
    # True if the prompt may still be on its way to the producer.
    may_be_early: bool


class LeaseRenewal(_Message, tag="Renewal", rename={"prompt_ids": "keys"}):
    """Asks the producer to keep the blocks of prompts whose requests are queued on the consumer."""

    prompt_ids: list[bytes]


class KVChunk(_Message, tag="Parcel"):
    """Describes the KV data in a frame's payload, `[num_heads, num_entries, head_bytes]`.

    The payload covers those tokens of `part` that belong to every one of `shards`.
    """

    part: KVSlice
    shards: list[Sharding]


class BufferedChunk(_Message, tag="Parked"):
    """Says where a KV chunk's frame lies in the producer's Mooncake buffer, until `ChunkAck`."""

    session: str
    address: int
    size: Count
    # A random key that encrypts this frame and no other.
    key: Annotated[bytes, Meta(min_length=32, max_length=32)]


class ChunkAck(_Message, tag="Taken"):
    """Tells the producer that a `BufferedChunk` has been read, so its memory can be reused."""


class Pending(_Message):
    """A keep-alive from a producer that has no KV chunk ready yet."""


class End(_Message):
    """The message that follows the last KV chunk of a stream."""


class Refusal(_Message):
    """Tells the consumer why the producer cannot serve its `ReadRequest`."""

    reason: str


class ProducerStatus(
    _Message,
    tag="Standing",
    rename={"num_steps": "steps", "num_working_steps": "working_steps", "prompt_ids": "keys"},
):
    """A producer engine's progress, from which a `StallDetector` decides whether to wait."""

    num_steps: int
    # The steps that have computed at least one token.
    num_working_steps: int
    # True during a step.
    is_busy: bool
    # The prompts that it has published.
    prompt_ids: frozenset[bytes]


class Heartbeat(_Message, tag="Beat", rename={"status": "standing"}):
    """A producer engine's sign of life, which it keeps overwriting in a store."""

    count: int
    directory: Directory
    status: ProducerStatus


Message = (
    EngineToken | Challenge | Hello | Directory | ReadRequest | Release | LeaseRenewal | KVChunk
    | BufferedChunk | ChunkAck | Pending | End | Refusal | Heartbeat
)  # fmt: skip
