"""Reads request bodies within a limit on each and a limit on their sum, and sends them on."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager

from aiohttp import web

from vllm_piton.proxy.apis import RequestError
from vllm_piton.proxy.settings import MIB

# How far a client's upload may fall behind the least rate, in bytes a second, or pause.
UPLOAD_TIMEOUT_SECONDS, MIN_UPLOAD_RATE = 60, 256 << 10
# Larger bodies leave this share of the budget to small ones.
SMALL_BODY_BYTES, _RESERVED_SHARE = MIB, 1 / 8
_PIECE_BYTES = 64 << 10
# What to send in place of a body: new bytes, and ranges of the client's own.
Parts = Sequence[bytes | range]


class BodyBudget:
    """Counts the bytes of all the request bodies that the proxy holds."""

    def __init__(self, max_each: int, max_total: int) -> None:
        self._max_each, self._max_total, self.used = max_each, max_total, 0
        self._max_large = max(max_each, max_total * (1 - _RESERVED_SHARE))

    def check(self, held: int, more: int) -> None:
        """Raise RequestError unless a body of `held` bytes may grow by `more`."""
        if held + more > self._max_each:
            raise RequestError(413, f"The request is larger than {self._max_each / MIB:g} MiB.")
        limit = self._max_total if held + more <= SMALL_BODY_BYTES else self._max_large
        if self.used + more > min(limit, self._max_total):
            raise RequestError(503, "The proxy holds too many large requests. Try again soon.")

    @contextmanager
    def body(self) -> Iterator["Body"]:
        """Yield an empty body that counts against this budget, and release it afterwards."""
        body = Body(self)
        try:
            yield body
        finally:
            body.release()


class Body:
    """The one copy of a client's request body."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget, self.content = budget, bytearray()

    async def read(self, request: web.Request) -> None:
        """Read all of `request`'s body. Raises RequestError if it is too large, slow or damaged.

        Only bytes that have arrived count, so a client cannot take room by announcing a length.
        """
        self._budget.check(0, request.content_length or 0)
        began = time.monotonic()
        try:
            while not request.content.at_eof():
                behind = max(0, time.monotonic() - began - len(self.content) / MIN_UPLOAD_RATE)
                async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS - behind):
                    piece = await request.content.readany()
                self._budget.check(len(self.content), len(piece))
                self._budget.used += len(piece)
                self.content += piece
        except TimeoutError:
            raise RequestError(408, "The request's body arrives too slowly.") from None
        except web.RequestPayloadError:
            raise RequestError(400, "The request's body does not fit its encoding.") from None

    def release(self) -> None:
        """Free the bytes now. A traceback may keep this object until a garbage collection."""
        self._budget.used -= len(self.content)
        self.content.clear()

    def payload(self, parts: Parts) -> bytes | AsyncIterator[bytes]:
        """Return `parts` as data for aiohttp's client. A large one is copied a piece at a time."""
        if sum(map(len, parts)) <= _PIECE_BYTES:
            return b"".join(self._pieces(parts))

        async def pieces() -> AsyncIterator[bytes]:
            for piece in self._pieces(parts):
                yield piece

        return pieces()

    def _pieces(self, parts: Parts) -> Iterator[bytes]:
        for part in parts:
            if isinstance(part, bytes):
                yield part
            else:
                for start in part[::_PIECE_BYTES]:
                    yield bytes(self.content[start : min(start + _PIECE_BYTES, part.stop)])
