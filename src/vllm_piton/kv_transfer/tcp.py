"""The `tcp` KV transport: each consumer rank reads straight from the producer's ranks.

A request has its own connection to each rank that it reads. So closing the connection cancels the
transfer, a slow reader delays only itself, and a dead server is noticed at once.
"""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty
from threading import BoundedSemaphore, Thread

from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer.connection import Connection, connect
from vllm_piton.kv_transfer.messages import (
    Address,
    Directory,
    End,
    KVChunk,
    KVSlice,
    LeaseRenewal,
    Pending,
    ReadRequest,
    Refusal,
    Release,
)
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.routing import route_slices
from vllm_piton.kv_transfer.sender import KVSender, PromptInfo, SendStream, StallDetector
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.kv_transfer.wire import Frame

MAX_CONNECTIONS = 2048
_KEEP_ALIVE_SECONDS = 0.25
_logger = logging.getLogger("vllm.piton")


class TcpTransport:
    """A `Transport` on plain sockets, with a thread for each connection."""

    _sender: KVSender
    _directory: Directory

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._settings = endpoint, endpoint.settings
        self._listener: socket.socket | None = None
        self._connection_limit = BoundedSemaphore(MAX_CONNECTIONS)

    def listen(self, sender: KVSender) -> Address:
        """Bind this producer rank's port, and return the address for consumers to connect to."""
        host, (public_host, port) = self._settings.host, self._endpoint.address
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family, backlog=4096)
        except (OSError, OverflowError) as error:
            raise StartupError(
                f"The KV connector cannot listen on {host!r}, port {port} ({error}). Each rank "
                "takes one port from kv_port on: change kv_port, or set it to 0 for any free port."
            ) from None
        self._sender = sender
        return public_host, self._listener.getsockname()[1]

    def serve(self, directory: Directory) -> None:
        """Start accepting consumers' connections, on a thread."""
        self._directory = directory
        Thread(target=self._accept, args=[self._listener], name="piton-listen", daemon=True).start()

    def push(self, prompt: PromptInfo) -> None:
        """Return None: this transport sends only what a consumer asks for."""

    def receive(self, stream: RecvStream) -> None:
        """Read a stream's slices from the producer ranks that hold them, all in parallel."""
        with self._connect(self._first_rank(stream.source.engine_token or "")) as (_, directory):
            ranks = directory.ranks
        readers = [
            Thread(target=self._read_from, args=[ranks[rank].address, slices, stream], daemon=True)
            for rank, slices in route_slices(stream.slices, ranks, self._endpoint.rank).items()
        ]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()

    def notify(self, engine_token: str, message: Release | LeaseRenewal) -> None:
        """Send a message to a producer's first rank, on a thread, ignoring any failure."""

        def send() -> None:
            # If this fails, the lease expires.
            with (
                suppress(TransferError),
                self._connect(self._first_rank(engine_token)) as (connection, _),
            ):
                connection.send_message(message)

        Thread(target=send, name="piton-notify", daemon=True).start()

    def close(self) -> None:
        """Stop listening, which also ends the threads that send."""
        if listener := self._listener:
            self._listener = None
            with suppress(OSError), listener:
                listener.shutdown(socket.SHUT_RDWR)

    def _send_chunk(self, connection: Connection, frame: Frame) -> None:
        connection.send(frame)

    def _receive_frame(self, connection: Connection) -> Frame:
        return connection.receive()

    def _first_rank(self, sealed_token: str) -> Address:
        secret = self._endpoint.secret
        return secret.open_engine_token(sealed_token, self._settings.transport).address

    @contextmanager
    def _connect(self, address: Address) -> Iterator[tuple[Connection, Directory]]:
        with connect(address, self._endpoint.secret, self._settings.timeout) as connection:
            yield connection, connection.handshake(self._endpoint.fingerprint)

    def _read_from(self, address: Address, slices: list[KVSlice], stream: RecvStream) -> None:
        source, shard = stream.source, self._endpoint.kv_cache.shard
        try:
            with self._connect(address) as (connection, _):
                request = ReadRequest(source.prompt_id, slices, shard, source.may_wait)
                connection.send_message(request)
                while not isinstance((frame := self._receive_frame(connection)).message, End):
                    stream.mark_alive()
                    if not isinstance(frame.message, Pending):
                        stream.put(frame.expect(KVChunk), frame.payload)
        except Exception as error:
            stream.fail(error)

    def _accept(self, listener: socket.socket) -> None:
        while self._listener:
            self._connection_limit.acquire()
            try:
                sock, _ = listener.accept()
                Thread(target=self._handle, args=[sock], name="piton-send", daemon=True).start()
            except (OSError, RuntimeError):
                self._connection_limit.release()
                time.sleep(_KEEP_ALIVE_SECONDS)

    def _handle(self, sock: socket.socket) -> None:
        try:
            with sock, suppress(OSError, TransferError):
                self._dispatch(Connection(sock, self._endpoint.secret, self._settings.timeout))
        finally:
            self._connection_limit.release()

    def _dispatch(self, connection: Connection) -> None:
        """Shake hands with a consumer, and act on the one message that it then sends."""
        remote_fingerprint = connection.accept_handshake()
        connection.send_message(self._directory)
        try:
            self._endpoint.fingerprint.require_same(remote_fingerprint)
        except TransferError as error:
            _logger.warning("Piton refuses a decode server: %s.", str(error))
            return
        match (frame := connection.receive()).message:
            case Release(prompt_id, may_be_early):
                self._sender.release(prompt_id, may_be_early)
            case LeaseRenewal(prompt_ids):
                self._sender.renew(prompt_ids)
            case _:
                self._serve_read(connection, frame.expect(ReadRequest))

    def _serve_read(self, connection: Connection, request: ReadRequest) -> None:
        # The consumer takes no chunks while it runs a long step, so it gets the longer timeout.
        connection.timeout = self._settings.lease
        stream = SendStream(request.prompt_id, list(request.slices), request.shard)
        self._sender.add_stream(stream)
        try:
            self._send_stream(connection, stream, request.may_wait)
        except TransferError as error:
            connection.send_message(Refusal(str(error)))
        finally:
            stream.is_closed = True

    def _send_stream(self, connection: Connection, stream: SendStream, may_wait: bool) -> None:
        stall_detector = StallDetector(stream.prompt_id, self._settings.timeout)
        if not may_wait and stream.prompt_id not in self._sender.status().prompt_ids:
            raise TransferError("it does not hold this prompt, or its lease has run out")
        while self._listener:
            try:
                frame = stream.frames.get(timeout=_KEEP_ALIVE_SECONDS)
            except Empty:
                stall_detector.check(self._sender.status())
                frame = Frame(Pending())
            if isinstance(frame.message, KVChunk):
                self._send_chunk(connection, frame)
                stall_detector.reset()
                continue
            connection.send_message(frame.message)
            if not isinstance(frame.message, Pending):
                return
