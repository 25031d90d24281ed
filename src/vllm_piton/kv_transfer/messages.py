"""All that one server says to another. A change to any of it needs a new `wire.VERSION`."""

from typing import Annotated

from msgspec import Meta, Struct

from vllm_piton.errors import TransferError

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
# The fields of a `Shard`.
Sharding = tuple[Count, Positive, Positive]
UNSHARDED: Sharding = 0, 1, 1
Address = tuple[str, int]


class KVSlice(Struct, frozen=True, array_like=True):
    """Some key heads of some tokens. Layers and heads are numbered through the whole model."""

    layer: Count
    first_head: Count
    last_head: Count
    start: Count
    stop: Count

    @property
    def heads(self) -> range:
        return range(self.first_head, self.last_head + 1)


class Fingerprint(Struct, frozen=True):
    """What two servers must have in common for one's cache to mean the same to the other."""

    model: str
    type: str
    layout: str

    def require_same(self, other: "Fingerprint") -> None:
        for trait in self.__struct_fields__:
            if (own := getattr(self, trait)) != (theirs := getattr(other, trait)):
                raise TransferError(
                    f"the servers differ in their {trait}: this one has {own!r}, and the other "
                    f"{theirs!r}"
                )


class RankInfo(Struct, frozen=True):
    """What one rank caches of every request, and where it listens."""

    shard: Sharding
    # For each of its layers, the first key head and the last.
    heads: dict[Count, tuple[Count, Count]]
    address: Address = ("", 0)
    # The layers of which it has every token, whatever its shard.
    whole: frozenset[Count] = frozenset()


class _Message(Struct, tag=True):
    pass


class Card(_Message):
    """Names a prefill engine. It is encrypted, since it passes through the API."""

    transport: str
    address: Address


class Challenge(_Message):
    nonce: bytes


class Hello(_Message):
    nonce: bytes
    identity: Fingerprint


class Directory(_Message):
    identity: Fingerprint
    ranks: list[RankInfo]


class Want(_Message):
    key: bytes
    slices: list[KVSlice]
    shard: Sharding
    # Whether the prompt may still be on its way to the prefill server.
    may_wait: bool


class Release(_Message):
    """One request for this prompt needs it no more."""

    key: bytes
    may_be_early: bool


class Renewal(_Message):
    """Requests for these prompts are waiting for room on a decode server."""

    keys: list[bytes]


class Parcel(_Message):
    """Its payload is [heads, tokens, bytes], for the tokens of the slice that all `shards` hold."""

    part: KVSlice
    shards: list[Sharding]


class Parked(_Message):
    """A parcel's frame lies in the sender's memory, until it is told `Taken`."""

    session: str
    address: int
    size: Count
    # The frame is encrypted under it, and no other is.
    key: Annotated[bytes, Meta(min_length=32, max_length=32)]


class Taken(_Message):
    pass


class Pending(_Message):
    pass


class End(_Message):
    pass


class Refusal(_Message):
    reason: str


class Standing(_Message):
    """What a prefill engine is doing, for those who wait for it."""

    steps: int
    # Those of the steps that have computed tokens.
    working_steps: int
    is_busy: bool
    keys: frozenset[bytes]


class Beat(_Message):
    """A prefill engine's sign of life, in a store."""

    count: int
    directory: Directory
    standing: Standing


Message = (
    Card | Challenge | Hello | Directory | Want | Release | Renewal | Parcel | Parked | Taken
    | Pending | End | Refusal | Beat
)  # fmt: skip
