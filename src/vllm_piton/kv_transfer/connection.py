"""Encrypted frames over one TCP connection, between two servers that share the token."""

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

# Until the other side has shown the token.
_LARGEST_GREETING = 8192
_LISTENER, _CALLER = b"listener", b"caller"


def _frame_keys(key: bytes, sender: bytes) -> Iterator[bytes]:
    """A key for each frame that one side sends. So none can be repeated, moved or sent back."""
    return (wire.keyed_hash(key, sender, nth.to_bytes(8, "little")) for nth in count())


class Connection:
    """Begins with `accept` on the listener's side, and with `greet` on the caller's."""

    _sending: Iterator[bytes]
    _receiving: Iterator[bytes]

    def __init__(self, stream: socket.socket, secret: Secret, timeout: float) -> None:
        """Each frame has `timeout` seconds, however slowly it trickles."""
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream, self._secret, self.timeout = stream, secret, timeout

    def send_message(self, message: Message) -> None:
        self.send(Frame(message))

    def send(self, frame: Frame) -> None:
        data = wire.encode(next(self._sending), frame)
        self._stream.settimeout(self.timeout)
        self._stream.sendall(data)

    def receive(self, limit: int = wire.LARGEST_FRAME) -> Frame:
        deadline, head = time.monotonic() + self.timeout, bytearray(wire.HEADER.size)
        self._fill(memoryview(head), deadline)
        data = head.ljust(wire.frame_size(head, limit), b"\0")
        self._fill(memoryview(data)[len(head) :], deadline)
        return wire.decode(next(self._receiving), data)

    def accept_handshake(self) -> Fingerprint:
        """The listener's side of the greeting."""
        self._use_keys(_LISTENER, b"greeting")
        self.send_message(Challenge(nonce := secrets.token_bytes(16)))
        self._use_keys(_LISTENER, b"answer", nonce)
        hello = self.receive(_LARGEST_GREETING).expect(Hello)
        self._use_keys(_LISTENER, b"session", nonce, hello.nonce)
        return hello.identity

    def handshake(self, identity: Fingerprint) -> Directory:
        self._use_keys(_CALLER, b"greeting")
        nonce = self.receive(_LARGEST_GREETING).expect(Challenge).nonce
        self._use_keys(_CALLER, b"answer", nonce)
        self.send_message(hello := Hello(secrets.token_bytes(16), identity))
        self._use_keys(_CALLER, b"session", nonce, hello.nonce)
        directory = self.receive().expect(Directory)
        identity.require_same(directory.identity)
        return directory

    def _use_keys(self, side: bytes, *stage: bytes) -> None:
        key, other = self._secret.derive_key(*stage), _CALLER if side == _LISTENER else _LISTENER
        self._sending, self._receiving = _frame_keys(key, side), _frame_keys(key, other)

    def _fill(self, rest: memoryview, deadline: float) -> None:
        while rest:
            self._stream.settimeout(max(deadline - time.monotonic(), 1e-6))
            if not (size := self._stream.recv_into(rest)):
                raise ConnectionResetError("the other side has closed the connection")
            rest = rest[size:]


@contextmanager
def connected(address: Address, secret: Secret, timeout: float) -> Iterator[Connection]:
    try:
        with socket.create_connection(address, timeout) as stream:
            yield Connection(stream, secret, timeout)
    except TimeoutError:
        raise TransferError(f"the prefill server has been silent for {timeout:g} s") from None
    except OSError as error:
        raise TransferError(f"the prefill server is lost ({error})") from None
