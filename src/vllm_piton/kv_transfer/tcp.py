"""Each rank of a decode server reads straight from the ranks of a prefill server.

A request has a connection of its own to each. So closing it cancels, a slow reader holds up only
itself, and a server that dies is missed at once.
"""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty
from threading import BoundedSemaphore, Thread

from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer.connection import Connection, connected
from vllm_piton.kv_transfer.messages import (
    Address,
    Directory,
    End,
    KVSlice,
    Parcel,
    Pending,
    Refusal,
    Release,
    Renewal,
    Want,
)
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.routing import route_slices
from vllm_piton.kv_transfer.sender import KVSender, Patience, PromptInfo, SendStream
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.kv_transfer.wire import Frame

MOST_CONNECTIONS = 2048
_BEAT_SECONDS = 0.25
_logger = logging.getLogger("vllm.piton")


class TcpTransport:
    _outbox: KVSender
    _directory: Directory

    def __init__(self, station: Endpoint) -> None:
        self._station, self._settings = station, station.settings
        self._listener: socket.socket | None = None
        self._places = BoundedSemaphore(MOST_CONNECTIONS)

    def listen(self, outbox: KVSender) -> Address:
        host, (name, port) = self._settings.host, self._station.address
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family, backlog=4096)
        except (OSError, OverflowError) as error:
            raise StartupError(
                f"The transfer cannot listen on {host!r}, port {port} ({error}). Each rank takes "
                "one port from kv_port on: change that, or set it to 0 for any."
            ) from None
        self._outbox = outbox
        return name, self._listener.getsockname()[1]

    def serve(self, directory: Directory) -> None:
        self._directory = directory
        Thread(target=self._accept, args=[self._listener], name="piton-listen", daemon=True).start()

    def demand_for(self, offer: PromptInfo) -> None:
        """It sends only what is asked for."""

    def fetch(self, delivery: RecvStream) -> None:
        with self._greeted(self._first_rank(delivery.source.card or "")) as (_, directory):
            ranks = directory.ranks
        readers = [
            Thread(target=self._read, args=[ranks[rank].address, own, delivery], daemon=True)
            for rank, own in route_slices(delivery.slices, ranks, self._station.rank).items()
        ]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()

    def tell(self, card: str, news: Release | Renewal) -> None:
        def say() -> None:
            # If this fails, the lease runs out.
            with suppress(TransferError), self._greeted(self._first_rank(card)) as (own, _):
                own.send_message(news)

        Thread(target=say, name="piton-tell", daemon=True).start()

    def close(self) -> None:
        if listener := self._listener:
            self._listener = None
            with suppress(OSError), listener:
                listener.shutdown(socket.SHUT_RDWR)

    def _send_parcel(self, connection: Connection, frame: Frame) -> None:
        connection.send(frame)

    def _receive(self, connection: Connection) -> Frame:
        return connection.receive()

    def _first_rank(self, card: str) -> Address:
        return self._station.secret.open_engine_token(card, self._settings.transport).address

    @contextmanager
    def _greeted(self, address: Address) -> Iterator[tuple[Connection, Directory]]:
        with connected(address, self._station.secret, self._settings.timeout) as connection:
            yield connection, connection.handshake(self._station.identity)

    def _read(self, address: Address, slices: list[KVSlice], delivery: RecvStream) -> None:
        source = delivery.source
        try:
            with self._greeted(address) as (connection, _):
                connection.send_message(
                    Want(source.key, slices, self._station.kv_cache.shard, source.may_wait)
                )
                while not isinstance((frame := self._receive(connection)).message, End):
                    delivery.heard()
                    if not isinstance(frame.message, Pending):
                        delivery.put(frame.expect(Parcel), frame.payload)
        except Exception as error:
            delivery.fail(error)

    def _accept(self, listener: socket.socket) -> None:
        while self._listener:
            self._places.acquire()
            try:
                stream, _ = listener.accept()
                Thread(target=self._answer, args=[stream], name="piton-send", daemon=True).start()
            except (OSError, RuntimeError):
                self._places.release()
                time.sleep(_BEAT_SECONDS)

    def _answer(self, stream: socket.socket) -> None:
        try:
            with stream, suppress(OSError, TransferError):
                self._converse(Connection(stream, self._station.secret, self._settings.timeout))
        finally:
            self._places.release()

    def _converse(self, connection: Connection) -> None:
        theirs = connection.accept_handshake()
        connection.send_message(self._directory)
        try:
            self._station.identity.require_same(theirs)
        except TransferError as error:
            _logger.warning("Piton refuses a decode server: %s.", str(error))
            return
        match (frame := connection.receive()).message:
            case Release(key, may_be_early):
                self._outbox.release(key, may_be_early)
            case Renewal(keys):
                self._outbox.renew(keys)
            case _:
                self._meet(connection, frame.expect(Want))

    def _meet(self, connection: Connection, want: Want) -> None:
        # The reader takes no parcels during a long step of its own.
        connection.timeout = self._settings.lease
        self._outbox.add(demand := SendStream(want.key, list(want.slices), want.shard))
        try:
            self._send_all(connection, demand, want.may_wait)
        except TransferError as error:
            connection.send_message(Refusal(str(error)))
        finally:
            demand.is_closed = True

    def _send_all(self, connection: Connection, demand: SendStream, may_wait: bool) -> None:
        patience = Patience(demand.key, self._settings.timeout)
        if not may_wait and demand.key not in self._outbox.standing().keys:
            raise TransferError("it does not hold this prompt, or its lease has run out")
        while self._listener:
            try:
                frame = demand.frames.get(timeout=_BEAT_SECONDS)
            except Empty:
                patience.require_hope(self._outbox.standing())
                frame = Frame(Pending())
            if isinstance(frame.message, Parcel):
                self._send_parcel(connection, frame)
                patience.renew()
                continue
            connection.send_message(frame.message)
            if not isinstance(frame.message, Pending):
                return
