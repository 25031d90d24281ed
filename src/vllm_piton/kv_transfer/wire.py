"""Frames: a fixed head, then a message in MessagePack and a payload, each encrypted.

The cipher is AES-256-GCM, and also authenticates the head. A frame has a key of its own, derived
from the caller's key and a 128-bit salt in its head, so servers need not agree on nonces. Callers
bind a frame to its place through their key: that of one name in a store, or of one position in a
connection.
"""

import secrets
import struct
from typing import NamedTuple, TypeVar

import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.messages import Message, Refusal

VERSION = 2
# The magic, the version, the sizes of the encrypted message and payload, and the salt. Every
# version's head has this size and begins alike, so that two releases refuse each other by name.
HEADER = struct.Struct("<4sHII16s")
LARGEST_FRAME = 4 << 20
# Leaves room for the rest of a frame.
LARGEST_PAYLOAD = (2 << 20) - 4096
_MAGIC, _SALT_BYTES, _TAG_BYTES = b"PITN", 16, 16
# Of the message and of the payload. A frame's key encrypts nothing else.
_NONCES = bytes(12), bytes(11) + b"\1"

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


def keyed_hash(key: bytes, *parts: Bytes) -> bytes:
    """Of 32 bytes, as `key` is. No other parts give the same."""
    hashed = blake3(key=key)
    for part in parts:
        hashed.update(len(part).to_bytes(8, "little")).update(part)
    return hashed.digest()


def encode(key: bytes, frame: Frame) -> bytes:
    """Encrypts a frame. The result is different each time."""
    parts = msgspec.msgpack.encode(frame.message), frame.payload
    return _encrypted(key, secrets.token_bytes(_SALT_BYTES), parts)


def encode_repeatably(key: bytes, message: Message) -> bytes:
    """Encrypts a message so that equal ones give equal bytes: the salt is its keyed hash."""
    body = msgspec.msgpack.encode(message)
    return _encrypted(key, keyed_hash(key, b"salt", body)[:_SALT_BYTES], (body, b""))


def frame_size(head: Bytes, limit: int = LARGEST_FRAME) -> int:
    """Of the whole frame that begins so."""
    if len(head) < HEADER.size or bytes(head[:4]) != _MAGIC:
        raise TransferError("what came is no frame of Piton's")
    _, version, message, payload, _ = HEADER.unpack_from(head)
    if version != VERSION:
        raise TransferError(
            f"the other server has wire version {version}, and this one {VERSION}: run the same "
            "release of Piton on both"
        )
    if (size := HEADER.size + message + payload) > limit:
        raise TransferError(f"a frame of {size} bytes is over the limit of {limit}")
    return size


def decode(key: bytes, data: Bytes) -> Frame:
    """Decrypts a frame. Nothing in it is parsed before all of it is authenticated."""
    if frame_size(data) != len(data):
        raise TransferError("a frame has the wrong length")
    _, _, size, _, salt = HEADER.unpack_from(data)
    head, body = memoryview(data)[: HEADER.size], memoryview(data)[HEADER.size :]
    cipher, parts = _cipher(key, salt), zip(_NONCES, (body[:size], body[size:]), strict=True)
    try:
        message, payload = (cipher.decrypt(nonce, part, head) for nonce, part in parts)
    except InvalidTag:
        raise TransferError(
            "a frame cannot be decrypted: the data is corrupt, or the servers' tokens differ"
        ) from None
    try:
        return Frame(msgspec.msgpack.decode(message, type=Message), payload)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise TransferError(f"a message is malformed ({error})") from None


def _cipher(key: bytes, salt: bytes) -> AESGCM:
    return AESGCM(keyed_hash(key, b"frame", salt))


def _encrypted(key: bytes, salt: bytes, parts: tuple[Bytes, Bytes]) -> bytes:
    head = HEADER.pack(_MAGIC, VERSION, *(len(part) + _TAG_BYTES for part in parts), salt)
    cipher = _cipher(key, salt)
    body = (cipher.encrypt(nonce, part, head) for nonce, part in zip(_NONCES, parts, strict=True))
    return b"".join((head, *body))
