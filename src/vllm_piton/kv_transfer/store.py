"""The client of an openYuanrong KV store, and the names of the KV cache entries in it."""

import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from threading import Lock
from typing import Any, NamedTuple

from msgspec import msgpack

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.messages import UNSHARDED, Fingerprint, Sharding
from vllm_piton.kv_transfer.settings import TransferSettings

_MAX_BATCH_SIZE = 1000
_CALL_SECONDS, _START_SECONDS = 3, 60
# After a failure, calls fail at once for this long. Otherwise each would wait for all before it.
_BACKOFF_SECONDS = 1


class EntryNames(NamedTuple):
    """Derives the names of one model's store entries. Different models share no name.

    A name is a secret, since it is also the key that encrypts its entry.
    """

    namespace: bytes

    @staticmethod
    def for_model(secret: Secret, fingerprint: Fingerprint) -> "EntryNames":
        """Return the names for this transfer token, model fingerprint and wire version."""
        return EntryNames(secret.derive_key(b"store", msgpack.encode((wire.VERSION, fingerprint))))

    def entry_name(self, prefix_hash: bytes, layer: int, head: int, shard: Sharding) -> bytes:
        """Return the name of one KV head's entry, for the segment that `prefix_hash` ends with."""
        location = msgpack.encode((layer, head, canonical_shard(shard)))
        return wire.keyed_hash(self.namespace, prefix_hash, location)


def canonical_shard(shard: Sharding) -> Sharding:
    """Return `shard`, or `UNSHARDED` if it is the only one and so its interleave has no effect."""
    return shard if shard[1] > 1 else UNSHARDED


def all_shards(shard: Sharding) -> list[Sharding]:
    """Return the shard of every rank in the context-parallel group that `shard` belongs to."""
    return [canonical_shard((rank, *shard[1:])) for rank in range(shard[1])]


def _batches(items: Sequence[Any]) -> Iterable[Sequence[Any]]:
    return (items[at : at + _MAX_BATCH_SIZE] for at in range(0, len(items), _MAX_BATCH_SIZE))


def _public_names(names: Sequence[bytes]) -> list[str]:
    """Hash the entry names: with the plain ones, whoever lists the store could decrypt it."""
    return [f"piton-{wire.keyed_hash(name).hex()[:40]}" for name in names]


class Store:
    """A thread-safe client of an openYuanrong worker, through a subprocess (`store_process.py`).

    A call that fails raises TransferError.
    """

    def __init__(self, settings: TransferSettings) -> None:
        self._settings, self._lock = settings, Lock()
        self._process: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._failure, self._fails_until = "", 0.0

    def put(self, entries: dict[bytes, bytes]) -> None:
        """Store entries by name, for the `lifetime` of the settings."""
        for batch in _batches(list(entries)):
            values = [entries[name] for name in batch]
            self._call("put", _public_names(batch), values, self._settings.lifetime)

    def get(self, names: Sequence[bytes]) -> list[bytes | None]:
        """Return each named entry, or None where it is missing."""
        return [x for batch in _batches(names) for x in self._call("get", _public_names(batch))]

    def exist(self, names: Sequence[bytes]) -> list[bool]:
        """Return whether each named entry is in the store."""
        return [x for batch in _batches(names) for x in self._call("exist", _public_names(batch))]

    def close(self) -> None:
        """End the subprocess. All later calls fail."""
        self._failure, self._fails_until = "it is closed", float("inf")
        self._stop_process()

    def _call(self, *call: object) -> Any:
        with self._lock:
            if time.monotonic() >= self._fails_until:
                failure, result = self._call_process(msgpack.encode(call))
                if not failure:
                    return result
                self._failure = failure
                self._fails_until = max(self._fails_until, time.monotonic() + _BACKOFF_SECONDS)
            raise TransferError(f"the store at {self._settings.store} fails: {self._failure}")

    def _call_process(self, call: bytes) -> tuple[str | None, Any]:
        """Return the failure or None, and the result. Starts the subprocess if there is none."""
        timeout = 4 * _CALL_SECONDS if self._process else _START_SECONDS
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
        arguments = child_end.fileno(), *self._settings.store_address, 1000 * _CALL_SECONDS
        command = [sys.executable, "-P", "-m", f"{__package__}.store_process", *map(str, arguments)]
        with child_end:
            return subprocess.Popen(command, pass_fds=[child_end.fileno()]), parent_end

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process[0].kill()
            process[0].wait()
