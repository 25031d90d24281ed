"""An encrypted TCP connection for KV transfer, between two servers with the same transfer token."""

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.messages import (
    Address,
    Challenge,
    Directory,
    Fingerprint,
    Hello,
    Message,
)
from vllm_piton.kv_transfer.wire import Frame

# The frame limit until the peer has proved that it has the transfer token.
_MAX_HANDSHAKE_BYTES = 8192
# These and the labels passed to `_use_keys` enter key derivation, so they are part of the format.
_LISTENER, _CALLER = b"listener", b"caller"


def _frame_keys(key: bytes, sender: bytes) -> Iterator[bytes]:
    """Yield a key per frame of one side, so that none can be replayed, reordered or reflected."""
    return (wire.keyed_hash(key, sender, index.to_bytes(8, "little")) for index in count())


class Connection:
    """Sends and receives encrypted frames on one socket.

    First the listener (a producer) calls `accept_handshake`, and the caller `handshake`.
    """

    _send_keys: Iterator[bytes]
    _recv_keys: Iterator[bytes]

    def __init__(self, stream: socket.socket, secret: Secret, timeout: float) -> None:
        """Wrap a socket. `timeout` is the seconds for a whole frame, however slowly it arrives."""
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream, self._secret, self.timeout = stream, secret, timeout

    def send_message(self, message: Message) -> None:
        """Encrypt and send a message that has no payload."""
        self.send(Frame(message))

    def send(self, frame: Frame) -> None:
        """Encrypt and send a frame, blocking until the socket has taken all of it."""
        data = wire.encode(next(self._send_keys), frame)
        self._stream.settimeout(self.timeout)
        self._stream.sendall(data)

    def receive(self, max_bytes: int = wire.MAX_FRAME_BYTES) -> Frame:
        """Receive and decrypt the next frame. Raises TransferError if it is invalid or too big."""
        deadline, header = time.monotonic() + self.timeout, bytearray(wire.HEADER.size)
        self._recv_into(memoryview(header), deadline)
        data = header.ljust(wire.frame_size(header, max_bytes), b"\0")
        self._recv_into(memoryview(data)[len(header) :], deadline)
        return wire.decode(next(self._recv_keys), data)

    def accept_handshake(self) -> Fingerprint:
        """Authenticate the caller, and return its fingerprint. A `Directory` must be sent next."""
        self._use_keys(_LISTENER, b"greeting")
        self.send_message(Challenge(nonce := secrets.token_bytes(16)))
        self._use_keys(_LISTENER, b"answer", nonce)
        hello = self.receive(_MAX_HANDSHAKE_BYTES).expect(Hello)
        self._use_keys(_LISTENER, b"session", nonce, hello.nonce)
        return hello.fingerprint

    def handshake(self, fingerprint: Fingerprint) -> Directory:
        """Answer the listener's challenge, and return the directory of its engine's ranks.

        Raises TransferError if that engine's fingerprint is not `fingerprint`.
        """
        self._use_keys(_CALLER, b"greeting")
        nonce = self.receive(_MAX_HANDSHAKE_BYTES).expect(Challenge).nonce
        self._use_keys(_CALLER, b"answer", nonce)
        self.send_message(hello := Hello(secrets.token_bytes(16), fingerprint))
        self._use_keys(_CALLER, b"session", nonce, hello.nonce)
        directory = self.receive().expect(Directory)
        fingerprint.require_same(directory.fingerprint)
        return directory

    def _use_keys(self, side: bytes, *phase: bytes) -> None:
        key, peer = self._secret.derive_key(*phase), _CALLER if side == _LISTENER else _LISTENER
        self._send_keys, self._recv_keys = _frame_keys(key, side), _frame_keys(key, peer)

    def _recv_into(self, buffer: memoryview, deadline: float) -> None:
        while buffer:
            self._stream.settimeout(max(deadline - time.monotonic(), 1e-6))
            if not (size := self._stream.recv_into(buffer)):
                raise ConnectionResetError("the other side has closed the connection")
            buffer = buffer[size:]


@contextmanager
def connect(address: Address, secret: Secret, timeout: float) -> Iterator[Connection]:
    """Connect to a producer rank. Socket errors within the block become TransferError."""
    try:
        with socket.create_connection(address, timeout) as stream:
            yield Connection(stream, secret, timeout)
    except TimeoutError:
        raise TransferError(f"the prefill server has been silent for {timeout:g} s") from None
    except OSError as error:
        raise TransferError(f"the connection to the prefill server has failed ({error})") from None
