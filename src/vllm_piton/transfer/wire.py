"""Frames: a fixed head, a message in MessagePack, and a payload of plain bytes.

The checksum is keyed. So it also shows who made a frame, and for which connection or name.
"""

import hmac
import struct
from typing import NamedTuple, TypeVar

import msgspec
from blake3 import blake3

from vllm_piton.errors import TransferError
from vllm_piton.transfer.messages import Message, Refusal

VERSION = 1
# The magic, the version, the sizes of the message and of the payload, and the checksum of both.
HEAD = struct.Struct("<4sHII16s")
LARGEST_FRAME = 4 << 20
# Leaves room for the rest of a frame.
LARGEST_PAYLOAD = (2 << 20) - 4096
_MAGIC = b"PITN"

Bytes = bytes | bytearray | memoryview
Expected = TypeVar("Expected")


class Frame(NamedTuple):
    message: Message
    payload: Bytes = b""

    def expect(self, kind: type[Expected]) -> Expected:
        if isinstance(self.message, kind):
            return self.message
        if isinstance(self.message, Refusal):
            raise TransferError(f"the prefill server refuses: {self.message.reason}")
        raise TransferError(f"a {type(self.message).__name__} came in place of a {kind.__name__}")


def digest(key: bytes, *parts: Bytes) -> bytes:
    """Of 32 bytes, as `key` is. No other parts give the same."""
    hashed = blake3(key=key)
    for part in parts:
        hashed.update(len(part).to_bytes(8, "little")).update(part)
    return hashed.digest()


def encode(key: bytes, frame: Frame) -> bytes:
    body = msgspec.msgpack.encode(frame.message), frame.payload
    return b"".join((HEAD.pack(_MAGIC, VERSION, *map(len, body), digest(key, *body)[:16]), *body))


def size_of(head: Bytes, limit: int = LARGEST_FRAME) -> int:
    """Of the whole frame that begins so."""
    if len(head) < HEAD.size or bytes(head[:4]) != _MAGIC:
        raise TransferError("what came is no frame of Piton's")
    _, version, message, payload, _ = HEAD.unpack_from(head)
    if version != VERSION:
        raise TransferError(f"the other server has wire version {version}, and this one {VERSION}")
    if (size := HEAD.size + message + payload) > limit:
        raise TransferError(f"a frame of {size} bytes is over the limit of {limit}")
    return size


def decode(key: bytes, data: Bytes) -> Frame:
    if size_of(data) != len(data):
        raise TransferError("a frame has the wrong length")
    _, _, size, _, checksum = HEAD.unpack_from(data)
    body = memoryview(data)[HEAD.size :]
    if not hmac.compare_digest(checksum, digest(key, body[:size], body[size:])[:16]):
        raise TransferError("a checksum is wrong: the data is corrupt, or the tokens differ")
    try:
        return Frame(msgspec.msgpack.decode(body[:size], type=Message), body[size:])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise TransferError(f"a message is malformed ({error})") from None
