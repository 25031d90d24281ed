"""Calls an openYuanrong worker for the process that started this one, and ends with it.

The client holds the GIL through every call. In a rank, a store that hangs would stop all steps.
"""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from msgspec import msgpack
from yr.datasystem import KVClient, WriteMode

_LARGEST_IN_A_BATCH = 500_000


def _put(client: KVClient, names: list[str], values: list[bytes], lifetime: int) -> None:
    if max(map(len, values)) >= _LARGEST_IN_A_BATCH:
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


def main(caller: Connection, host: str, port: int, milliseconds: int) -> None:
    client, calls = None, dict[str, Any](put=_put, get=_get, exist=KVClient.exist)
    answer: tuple[str | None, Any]
    while True:
        call, *arguments = msgpack.decode(caller.recv_bytes())
        try:
            if client is None:
                client = KVClient(host, port, milliseconds, req_timeout_ms=milliseconds)
                client.init()
            answer = None, calls[call](client, *arguments)
        except RuntimeError as error:
            # A worker that has restarted does not know this client.
            client, answer = None, (str(error).partition("\n")[0][:200], None)
        caller.send_bytes(msgpack.encode(answer))


if __name__ == "__main__":
    descriptor, host, *numbers = sys.argv[1:]
    with suppress(EOFError, OSError, KeyboardInterrupt):
        main(Connection(int(descriptor)), host, *map(int, numbers))
