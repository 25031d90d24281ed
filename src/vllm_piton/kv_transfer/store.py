"""An openYuanrong worker, and the names under which the cache lies there."""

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

_NAMES_IN_A_CALL = 1000
_CALL_SECONDS, _START_SECONDS = 3, 60
# After a failure, calls fail at once for so long. Otherwise each would wait for all before it.
_RESPITE_SECONDS = 1


class EntryNames(NamedTuple):
    """Models that differ share no name. A name is secret: its value is encrypted under it."""

    space: bytes

    @staticmethod
    def for_model(secret: Secret, identity: Fingerprint) -> "EntryNames":
        return EntryNames(secret.derive_key(b"store", msgpack.encode((wire.VERSION, identity))))

    def entry_name(self, digest: bytes, layer: int, head: int, shard: Sharding) -> bytes:
        return wire.keyed_hash(self.space, digest, msgpack.encode((layer, head, plain(shard))))


def plain(shard: Sharding) -> Sharding:
    return shard if shard[1] > 1 else UNSHARDED


def shards_like(shard: Sharding) -> list[Sharding]:
    return [plain((rank, *shard[1:])) for rank in range(shard[1])]


def _batches(items: Sequence[Any]) -> Iterable[Sequence[Any]]:
    return (items[at : at + _NAMES_IN_A_CALL] for at in range(0, len(items), _NAMES_IN_A_CALL))


def _listed(names: Sequence[bytes]) -> list[str]:
    """Not the names themselves, or whoever can list the store could decrypt its values."""
    return [f"piton-{wire.keyed_hash(name).hex()[:40]}" for name in names]


class Store:
    """Any thread may call it. A call that fails raises TransferError."""

    def __init__(self, settings: TransferSettings) -> None:
        self._settings, self._lock = settings, Lock()
        self._helper: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._failure, self._fails_until = "", 0.0

    def put(self, values: dict[bytes, bytes]) -> None:
        for names in _batches(list(values)):
            self._call("put", _listed(names), [values[n] for n in names], self._settings.lifetime)

    def get(self, names: Sequence[bytes]) -> list[bytes | None]:
        return [value for own in _batches(names) for value in self._call("get", _listed(own))]

    def exist(self, names: Sequence[bytes]) -> list[bool]:
        return [found for own in _batches(names) for found in self._call("exist", _listed(own))]

    def close(self) -> None:
        self._failure, self._fails_until = "it is closed", float("inf")
        self._end_helper()

    def _call(self, *call: object) -> Any:
        with self._lock:
            if time.monotonic() >= self._fails_until:
                failure, answer = self._ask_helper(msgpack.encode(call))
                if not failure:
                    return answer
                self._failure = failure
                self._fails_until = max(self._fails_until, time.monotonic() + _RESPITE_SECONDS)
            raise TransferError(f"the store at {self._settings.store} fails: {self._failure}")

    def _ask_helper(self, call: bytes) -> tuple[str | None, Any]:
        patience = 4 * _CALL_SECONDS if self._helper else _START_SECONDS
        try:
            _, pipe = self._helper = self._helper or self._start_helper()
            pipe.send_bytes(call)
            if not pipe.poll(patience):
                raise TimeoutError("its client hangs")
            return msgpack.decode(pipe.recv_bytes())
        except (OSError, EOFError) as error:
            self._end_helper()
            return str(error) or "its client has ended", None

    def _start_helper(self) -> tuple[subprocess.Popen[bytes], Connection]:
        own, theirs = Pipe()
        arguments = theirs.fileno(), *self._settings.store_address, 1000 * _CALL_SECONDS
        command = [sys.executable, "-P", "-m", f"{__package__}.store_process", *map(str, arguments)]
        with theirs:
            return subprocess.Popen(command, pass_fds=[theirs.fileno()]), own

    def _end_helper(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper[0].kill()
            helper[0].wait()
