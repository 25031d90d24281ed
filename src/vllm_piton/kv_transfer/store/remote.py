"""A KV store of another program, whose client runs in a subprocess.

Inside a worker, a client that hangs or crashes would stop all steps.
"""

import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from threading import Lock
from typing import Any

from msgspec import msgpack

from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer.store.interface import EntryName

_MAX_BATCH_SIZE = 1000
_CALL_SECONDS, _START_SECONDS, _CLOSE_SECONDS = 12, 60, 2
# After a failure, calls fail at once for this long. Otherwise each would wait for all before it.
_BACKOFF_SECONDS = 1


def _batches(items: Sequence[Any]) -> Iterable[Sequence[Any]]:
    return (items[at : at + _MAX_BATCH_SIZE] for at in range(0, len(items), _MAX_BATCH_SIZE))


def _public_names(names: Sequence[EntryName]) -> list[str]:
    return [f"piton-{name.public.hex()[:40]}" for name in names]


class RemoteStore:
    """A `Store` at `address`. The sibling `module` runs its client, which takes `options`."""

    def __init__(self, module: str, address: str, options: Mapping[str, object]) -> None:
        self._module, self._address, self._options = module, address, options
        self._lock = Lock()
        self._process: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._failure, self._fails_until = "", 0.0

    def require_connection(self, advice: str) -> None:
        """Raise StartupError, with the sentence `advice`, unless the store answers."""
        try:
            self.exist([EntryName(bytes(32))])
        except TransferError as error:
            self.close()
            raise StartupError(f"The KV connector cannot connect: {error}. {advice}") from None

    def put(self, entries: Mapping[EntryName, bytes]) -> int:
        """Store entries, and return their bytes."""
        for batch in _batches(list(entries)):
            self._call("put", _public_names(batch), [entries[name] for name in batch])
        return sum(map(len, entries.values()))

    def get(self, names: Sequence[EntryName]) -> list[bytes | None]:
        """Return each named entry, or None where it is missing."""
        return [x for batch in _batches(names) for x in self._call("get", _public_names(batch))]

    def exist(self, names: Sequence[EntryName]) -> list[bool]:
        """Return whether each named entry is in the store."""
        return [x for batch in _batches(names) for x in self._call("exist", _public_names(batch))]

    def discard(self, names: Sequence[EntryName]) -> None:
        """Remove the named entries."""
        for batch in _batches(names):
            self._call("delete", _public_names(batch))

    def close(self) -> None:
        """End the subprocess, which may first take leave of the store. All later calls fail."""
        self._failure, self._fails_until = "it is closed", float("inf")
        if (process := self._process) and self._lock.acquire(blocking=False):
            process[1].close()
            self._lock.release()
            with suppress(subprocess.TimeoutExpired):
                process[0].wait(_CLOSE_SECONDS)
        self._stop_process()

    def _call(self, *call: object) -> Any:
        with self._lock:
            if time.monotonic() >= self._fails_until:
                failure, result = self._call_process(msgpack.encode(call))
                if not failure:
                    return result
                self._failure = failure
                self._fails_until = max(self._fails_until, time.monotonic() + _BACKOFF_SECONDS)
            raise TransferError(f"the store at {self._address} fails: {self._failure}")

    def _call_process(self, call: bytes) -> tuple[str | None, Any]:
        """Return the failure or None, and the result. Starts the subprocess if there is none."""
        timeout = _CALL_SECONDS if self._process else _START_SECONDS
        try:
            _, pipe = self._process = self._process or self._start_process()
            pipe.send_bytes(call)
            if not pipe.poll(timeout):
                raise TimeoutError("its client hangs")
            return msgpack.decode(pipe.recv_bytes())
        except (OSError, EOFError) as error:
            self._stop_process()
            return str(error) or "its client has ended", None

    def _start_process(self) -> tuple[subprocess.Popen[bytes], Connection]:
        parent_end, child_end = Pipe()
        parent_end.send_bytes(msgpack.encode(self._options))
        module = f"{__package__}.{self._module}"
        command = [sys.executable, "-P", "-m", module, str(child_end.fileno())]
        with child_end:
            return subprocess.Popen(command, pass_fds=[child_end.fileno()]), parent_end

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process[0].kill()
            process[0].wait()
