"""The main loop of the subprocess in which a `RemoteStore` runs a store's own client."""

import sys
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

from msgspec import msgpack


class Client(Protocol):
    """A store's client, with strings as names. A call that fails raises RuntimeError."""

    def put(self, names: list[str], values: list[bytes]) -> None:
        """Store a value under each name."""

    def get(self, names: list[str]) -> list[bytes | None]:
        """Return each value, or None where it is missing."""

    def exist(self, names: list[str]) -> list[bool]:
        """Return whether each name has a value."""

    def delete(self, names: list[str]) -> None:
        """Remove the named values."""

    def close(self) -> None:
        """Leave the store."""


def serve(make_client: Callable[..., Client]) -> None:
    """Answer each call from the parent with `(failure or None, result)`, until the pipe closes.

    The first argument of the process is the pipe. Its first message has `make_client`'s keywords.
    """
    parent = Connection(int(sys.argv[1]))
    reply: tuple[str | None, Any]
    with (
        suppress(EOFError, OSError, KeyboardInterrupt),
        closing(make_client(**msgpack.decode(parent.recv_bytes()))) as client,
    ):
        while True:
            method, *arguments = msgpack.decode(parent.recv_bytes())
            try:
                reply = None, getattr(client, method)(*arguments)
            except RuntimeError as error:
                reply = str(error).partition("\n")[0][:200], None
            parent.send_bytes(msgpack.encode(reply))
