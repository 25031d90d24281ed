"""The `mooncake` KV transport: the `tcp` protocol, with KV chunks on Mooncake's transfer engine.

The transfer engine lets anyone read and write the memory that is registered with it, and cannot
cancel a transfer. So it gets a bounce buffer in place of the KV cache, and that buffer only ever
holds encrypted frames. Each frame has a random key, which reaches the consumer over the TCP
connection, and is decrypted only after it has been copied out.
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
from vllm_piton.kv_transfer.messages import BufferedChunk, ChunkAck
from vllm_piton.kv_transfer.tcp import TcpTransport
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.kv_transfer.wire import Frame

# Ascend registers memory in pages of this size. One page holds one KV chunk's frame.
_PAGE_BYTES, _NUM_PAGES = 2 << 20, 32
# How long a page stays unused after a failed read, whose data may still land in it.
_QUARANTINE_SECONDS = 5
_TIMEOUT_VARS = "MC_TRANSFER_TIMEOUT", "MC_TCP_PROGRESS_TIMEOUT_SEC", "MC_TCP_STATUS_TIMEOUT_SEC"


class _PagePool:
    """Lends the aligned memory pages of the bounce buffer to the transport's threads."""

    def __init__(self, memory: memoryview, address: int) -> None:
        padding = -address % _PAGE_BYTES
        self.memory, self.address = memory[padding:][: _NUM_PAGES * _PAGE_BYTES], address + padding
        # For each free page, the time from which it may be used, and its offset.
        self._free = deque((0.0, at) for at in range(0, _NUM_PAGES * _PAGE_BYTES, _PAGE_BYTES))
        self._returned = Condition()

    @contextmanager
    def borrow(self, timeout: float) -> Iterator[int]:
        """Yield a free page's offset. The page is quarantined if the block raises."""
        deadline = time.monotonic() + timeout
        with self._returned:
            while not self._free or self._free[0][0] > time.monotonic():
                if time.monotonic() > deadline:
                    raise TransferError("Mooncake's buffer has no free page")
                self._returned.wait(0.1)
            _, offset = self._free.popleft()
        has_failed = True
        try:
            yield offset
            has_failed = False
        finally:
            with self._returned:
                if has_failed:
                    self._free.append((time.monotonic() + _QUARANTINE_SECONDS, offset))
                else:
                    self._free.appendleft((0.0, offset))
                self._returned.notify()


class MooncakeTransport(TcpTransport):
    """A `Transport` on which the consumer reads KV chunks from the producer's bounce buffer."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        device, (host, _) = endpoint.kv_cache.device, endpoint.address
        for name in _TIMEOUT_VARS:
            os.environ.setdefault(name, str(max(5, round(endpoint.settings.timeout))))
        protocol = device.kv_transfer.prepare_mooncake(endpoint.settings.ascend_local_comm_res_path)
        self._buffer = device.kv_transfer.allocate_buffer((_NUM_PAGES + 1) * _PAGE_BYTES)
        self._pages = _PagePool(self._buffer.numpy().data, self._buffer.data_ptr())
        self._engine = TransferEngine()
        if code := self._engine.initialize(host, "P2PHANDSHAKE", protocol, ""):
            raise StartupError(
                f"Mooncake's transfer engine does not start with the {protocol} protocol (code "
                f"{code}). Install a build that has it, or use the tcp transport."
            )
        if code := self._engine.register_memory(self._pages.address, _NUM_PAGES * _PAGE_BYTES):
            raise StartupError(
                f"Mooncake's transfer engine cannot register its buffer (code {code}). Use the tcp "
                "transport."
            )
        name = f"[{host}]" if ":" in host else host
        self._session = f"{name}:{self._engine.get_rpc_port()}"

    def _send_chunk(self, connection: Connection, frame: Frame) -> None:
        data = wire.encode(key := secrets.token_bytes(32), frame)
        with self._pages.borrow(connection.timeout) as offset:
            self._pages.memory[offset : offset + len(data)] = data
            connection.send_message(
                BufferedChunk(self._session, self._pages.address + offset, len(data), key)
            )
            connection.receive().expect(ChunkAck)

    def _receive_frame(self, connection: Connection) -> Frame:
        frame = connection.receive()
        if not isinstance(remote := frame.message, BufferedChunk):
            return frame
        if remote.size > _PAGE_BYTES:
            raise TransferError(
                f"a frame of {remote.size} bytes is over the limit of {_PAGE_BYTES}"
            )
        with self._pages.borrow(connection.timeout) as offset:
            local = self._pages.address + offset
            if self._engine.transfer_sync_read(remote.session, local, remote.address, remote.size):
                raise TransferError("Mooncake could not read from the prefill server")
            data = bytes(self._pages.memory[offset : offset + remote.size])
        connection.send_message(ChunkAck())
        return wire.decode(remote.key, data)
