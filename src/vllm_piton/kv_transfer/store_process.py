"""The subprocess that runs openYuanrong's client for a `Store`, and ends with its parent.

The client holds the GIL through every call. Inside a worker, a hung store would stop all steps.
"""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from msgspec import msgpack
from yr.datasystem import KVClient, WriteMode

# Values of this size or more are stored one by one, not with `mset`.
_MSET_LIMIT_BYTES = 500_000


def _put(client: KVClient, names: list[str], values: list[bytes], lifetime: int) -> None:
    if max(map(len, values)) >= _MSET_LIMIT_BYTES:
        for name, value in zip(names, values, strict=True):
            client.set(name, value, WriteMode.NONE_L2_CACHE_EVICT, lifetime)
    elif failed := client.mset(names, values, WriteMode.NONE_L2_CACHE_EVICT, lifetime):
        raise RuntimeError(f"it has refused {len(failed)} values")


def _get(client: KVClient, names: list[str]) -> list[bytes | None]:
    try:
        return client.get(names)
    except RuntimeError as error:
        if "Key not found" not in str(error):
            raise
        return [None] * len(names)


def main(parent: Connection, host: str, port: int, timeout_ms: int) -> None:
    """Answer each call from the parent with `(failure or None, result)`, until the pipe closes."""
    client, methods = None, dict[str, Any](put=_put, get=_get, exist=KVClient.exist)
    reply: tuple[str | None, Any]
    while True:
        method, *arguments = msgpack.decode(parent.recv_bytes())
        try:
            if client is None:
                client = KVClient(host, port, timeout_ms, req_timeout_ms=timeout_ms)
                client.init()
            reply = None, methods[method](client, *arguments)
        except RuntimeError as error:
            # Reconnect at the next call: a store that has restarted does not know this client.
            client, reply = None, (str(error).partition("\n")[0][:200], None)
        parent.send_bytes(msgpack.encode(reply))


if __name__ == "__main__":
    descriptor, host, *numbers = sys.argv[1:]
    with suppress(EOFError, OSError, KeyboardInterrupt):
        main(Connection(int(descriptor)), host, *map(int, numbers))
