"""Frames over one TCP connection, between two servers that have shown each other the token."""

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from vllm_piton.errors import TransferError
from vllm_piton.transfer import wire
from vllm_piton.transfer.messages import Address, Challenge, Directory, Hello, Identity, Message
from vllm_piton.transfer.trust import Secret
from vllm_piton.transfer.wire import Frame

# Until the other side has shown the token.
_LARGEST_GREETING = 8192


class Connection:
    def __init__(self, stream: socket.socket, secret: Secret, timeout: float) -> None:
        """Each frame has `timeout` seconds, however slowly it trickles."""
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream, self._secret, self.timeout = stream, secret, timeout
        self.key = secret.derived(b"greeting")

    def say(self, message: Message) -> None:
        self.send(wire.encode(self.key, Frame(message)))

    def send(self, frame: bytes) -> None:
        self._stream.settimeout(self.timeout)
        self._stream.sendall(frame)

    def receive(self, limit: int = wire.LARGEST_FRAME) -> Frame:
        deadline, head = time.monotonic() + self.timeout, bytearray(wire.HEAD.size)
        self._fill(memoryview(head), deadline)
        data = head.ljust(wire.size_of(head, limit), b"\0")
        self._fill(memoryview(data)[len(head) :], deadline)
        return wire.decode(self.key, data)

    def accept(self) -> Identity:
        """The listener's side of the greeting."""
        self.say(Challenge(nonce := secrets.token_bytes(16)))
        self.key = self._secret.derived(b"answer", nonce)
        hello = self.receive(_LARGEST_GREETING).expect(Hello)
        self.key = self._secret.derived(b"session", nonce, hello.nonce)
        return hello.identity

    def greet(self, identity: Identity) -> Directory:
        nonce = self.receive(_LARGEST_GREETING).expect(Challenge).nonce
        self.key = self._secret.derived(b"answer", nonce)
        self.say(hello := Hello(secrets.token_bytes(16), identity))
        self.key = self._secret.derived(b"session", nonce, hello.nonce)
        directory = self.receive().expect(Directory)
        identity.require_same(directory.identity)
        return directory

    def _fill(self, rest: memoryview, deadline: float) -> None:
        while rest:
            self._stream.settimeout(max(deadline - time.monotonic(), 1e-6))
            if not (count := self._stream.recv_into(rest)):
                raise ConnectionResetError("the other side has closed the connection")
            rest = rest[count:]


@contextmanager
def connected(address: Address, secret: Secret, timeout: float) -> Iterator[Connection]:
    try:
        with socket.create_connection(address, timeout) as stream:
            yield Connection(stream, secret, timeout)
    except TimeoutError:
        raise TransferError(f"the prefill server has been silent for {timeout:g} s") from None
    except OSError as error:
        raise TransferError(f"the prefill server is lost ({error})") from None
