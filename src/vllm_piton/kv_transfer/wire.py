"""The wire format of KV transfer: a frame is a header, a MessagePack message and a payload.

The message and the payload are encrypted with AES-256-GCM, which also authenticates the header.
Each frame has its own key, derived from the caller's key and a 128-bit salt in the header, so
servers need not coordinate nonces. Callers bind a frame to its place through the key that they
pass: that of one entry in a store, or of one position in a connection.
"""

import secrets
import struct
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple, TypeVar

import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.messages import Message, Refusal

VERSION = 2
# The magic, the version, the sizes of the encrypted message and payload, and the salt. In every
# version the header has this size and begins alike, so that a mismatch can be reported as one.
HEADER = struct.Struct("<4sHII16s")
MAX_FRAME_BYTES = 4 << 20
# With its header and message, a frame still fits one 2 MiB page of Mooncake's buffer.
MAX_PAYLOAD_BYTES = (2 << 20) - 4096
_MAGIC, _SALT_BYTES, _TAG_BYTES = b"PITN", 16, 16
# For the message and the payload. Fixed nonces are safe: a frame's key encrypts nothing else.
_NONCES = bytes(12), bytes(11) + b"\1"
_DECODER = msgspec.msgpack.Decoder(Message)

Bytes = bytes | bytearray | memoryview
MessageT = TypeVar("MessageT")


class Frame(NamedTuple):
    """A decrypted frame. Only a `KVChunk` has a payload."""

    message: Message
    payload: Bytes = b""

    def expect(self, cls: type[MessageT]) -> MessageT:
        """Return the message if it is a `cls`, or raise TransferError, with a refusal's reason."""
        if isinstance(self.message, cls):
            return self.message
        if isinstance(self.message, Refusal):
            raise TransferError(f"the prefill server refuses: {self.message.reason}")
        raise TransferError(f"received {type(self.message).__name__} in place of {cls.__name__}")


def keyed_hash(key: bytes, *parts: Bytes) -> bytes:
    """Return the 32-byte BLAKE3 hash of `parts` under a 32-byte key.

    Each part is prefixed with its length, so the same bytes split otherwise give another hash.
    """
    hasher = blake3(key=key)
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little")).update(part)
    return hasher.digest()


def keyed_hashes(key: bytes, firsts: Iterable[bytes], seconds: Iterable[bytes]) -> list[bytes]:
    """Return `keyed_hash(key, first, second)` for each of `firsts` with each of `seconds`."""
    pairs = product(*([len(x).to_bytes(8, "little") + x for x in xs] for xs in (firsts, seconds)))
    return [blake3(first + second, key=key).digest() for first, second in pairs]


def encode(key: bytes, frame: Frame) -> bytes:
    """Serialize and encrypt a frame. The salt is random, so the result differs each time."""
    parts = msgspec.msgpack.encode(frame.message), frame.payload
    return _encrypt(key, secrets.token_bytes(_SALT_BYTES), parts)


def encode_deterministic(key: bytes, message: Message) -> bytes:
    """Encrypt a message so that equal messages give equal bytes: the salt is its keyed hash."""
    body = msgspec.msgpack.encode(message)
    return _encrypt(key, keyed_hash(key, b"salt", body)[:_SALT_BYTES], (body, b""))


def frame_size(header: Bytes, max_bytes: int = MAX_FRAME_BYTES) -> int:
    """Return the total bytes of the frame that starts with `header`.

    Raises TransferError for a wrong magic, another version, or a size over `max_bytes`.
    """
    if len(header) < HEADER.size or bytes(header[:4]) != _MAGIC:
        raise TransferError("the data received is not a frame of Piton's KV transfer")
    _, version, message_bytes, payload_bytes, _ = HEADER.unpack_from(header)
    if version != VERSION:
        raise TransferError(
            f"the other server has wire version {version}, and this one {VERSION}: run the same "
            "release of Piton on both"
        )
    if (size := HEADER.size + message_bytes + payload_bytes) > max_bytes:
        raise TransferError(f"a frame of {size} bytes is over the limit of {max_bytes}")
    return size


def decode(
    key: bytes, data: Bytes, into: memoryview | None = None, max_bytes: int = MAX_FRAME_BYTES
) -> Frame:
    """Decrypt and parse a frame, or raise TransferError. It is authenticated before any parsing.

    If `into` has the payload's size, it becomes the payload. After an error, it holds garbage.
    """
    if frame_size(data, max_bytes) != len(data):
        raise TransferError("a frame has the wrong length")
    _, _, size, _, salt = HEADER.unpack_from(data)
    header, body = memoryview(data)[: HEADER.size], memoryview(data)[HEADER.size :]
    cipher, payload = _cipher(key, salt), into
    try:
        message = cipher.decrypt(_NONCES[0], body[:size], header)
        if payload is None or len(payload) != len(body) - size - _TAG_BYTES:
            payload = memoryview(cipher.decrypt(_NONCES[1], body[size:], header))
        else:
            cipher.decrypt_into(_NONCES[1], body[size:], header, payload)
    except InvalidTag:
        raise TransferError(
            "a frame cannot be decrypted: the data is corrupt, or the servers' transfer tokens "
            "differ"
        ) from None
    try:
        return Frame(_DECODER.decode(message), payload)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise TransferError(f"a message is malformed ({error})") from None


def _cipher(key: bytes, salt: bytes) -> AESGCM:
    return AESGCM(keyed_hash(key, b"frame", salt))


def _encrypt(key: bytes, salt: bytes, parts: tuple[Bytes, Bytes]) -> bytes:
    header = HEADER.pack(_MAGIC, VERSION, *(len(part) + _TAG_BYTES for part in parts), salt)
    cipher = _cipher(key, salt)
    body = (cipher.encrypt(nonce, part, header) for nonce, part in zip(_NONCES, parts, strict=True))
    return b"".join((header, *body))
