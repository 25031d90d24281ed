"""As `tcp`, but the parcels pass through Mooncake's transfer engine.

The engine lets anyone read and write what is registered with it, and cannot cancel a transfer. So
it gets a buffer of its own, which only ever holds encrypted frames. Each has a random key, which
goes to its reader over the TCP connection, and is decrypted only once it is copied out.
"""

import os
import secrets
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

from mooncake.engine import TransferEngine

from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.connection import Connection
from vllm_piton.kv_transfer.messages import Parked, Taken
from vllm_piton.kv_transfer.tcp import TcpTransport
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.kv_transfer.wire import Frame

# Ascend registers memory in pages of this size. One holds a parcel's frame.
PAGE, PAGES = 2 << 20, 32
# How long a page rests after a read that failed, and may yet land.
_REST_SECONDS = 5
_TIMEOUTS = "MC_TRANSFER_TIMEOUT", "MC_TCP_PROGRESS_TIMEOUT_SEC", "MC_TCP_STATUS_TIMEOUT_SEC"


class _Pages:
    def __init__(self, memory: memoryview, address: int) -> None:
        skipped = -address % PAGE
        self.memory, self.address = memory[skipped:][: PAGES * PAGE], address + skipped
        # Each with the time from which it may be used.
        self._free = deque((0.0, at) for at in range(0, PAGES * PAGE, PAGE))
        self._returned = Condition()

    @contextmanager
    def one(self, timeout: float) -> Iterator[int]:
        deadline = time.monotonic() + timeout
        with self._returned:
            while not self._free or self._free[0][0] > time.monotonic():
                if time.monotonic() > deadline:
                    raise TransferError("Mooncake's buffer has no free page")
                self._returned.wait(0.1)
            _, at = self._free.popleft()
        has_failed = True
        try:
            yield at
            has_failed = False
        finally:
            with self._returned:
                if has_failed:
                    self._free.append((time.monotonic() + _REST_SECONDS, at))
                else:
                    self._free.appendleft((0.0, at))
                self._returned.notify()


class MooncakeTransport(TcpTransport):
    def __init__(self, station: Endpoint) -> None:
        super().__init__(station)
        device, (host, _) = station.kv_cache.device, station.address
        for name in _TIMEOUTS:
            os.environ.setdefault(name, str(max(5, round(station.settings.timeout))))
        protocol = device.kv_transfer.prepare_mooncake(station.settings.ascend_local_comm_res_path)
        self._buffer = device.kv_transfer.allocate_buffer((PAGES + 1) * PAGE)
        self._pages = _Pages(self._buffer.numpy().data, self._buffer.data_ptr())
        self._engine = TransferEngine()
        if code := self._engine.initialize(host, "P2PHANDSHAKE", protocol, ""):
            raise StartupError(
                f"Mooncake's engine does not start with its {protocol} protocol (code {code}). "
                "Install a build that has it, or use the tcp transport."
            )
        if code := self._engine.register_memory(self._pages.address, PAGES * PAGE):
            raise StartupError(f"Mooncake's engine does not take its buffer (code {code}).")
        name = f"[{host}]" if ":" in host else host
        self._session = f"{name}:{self._engine.get_rpc_port()}"

    def _send_parcel(self, connection: Connection, frame: Frame) -> None:
        data = wire.encode(key := secrets.token_bytes(32), frame)
        with self._pages.one(connection.timeout) as at:
            self._pages.memory[at : at + len(data)] = data
            connection.send_message(Parked(self._session, self._pages.address + at, len(data), key))
            connection.receive().expect(Taken)

    def _receive(self, connection: Connection) -> Frame:
        frame = connection.receive()
        if not isinstance(parked := frame.message, Parked):
            return frame
        if parked.size > PAGE:
            raise TransferError(f"a frame of {parked.size} bytes is over the limit of {PAGE}")
        with self._pages.one(connection.timeout) as at:
            own = self._pages.address + at
            if self._engine.transfer_sync_read(parked.session, own, parked.address, parked.size):
                raise TransferError("Mooncake's engine could not read from the prefill server")
            data = bytes(self._pages.memory[at : at + parked.size])
        connection.send_message(Taken())
        return wire.decode(parked.key, data)
