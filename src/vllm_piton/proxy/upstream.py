"""Calls one server, and holds its answer back for as long as another server could replace it."""

import re
from collections.abc import Awaitable, Callable, Mapping
from enum import StrEnum, auto

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from vllm_piton.proxy.bodies import Body, Parts
from vllm_piton.proxy.events import SEPARATOR, Meaning, meaning_of
from vllm_piton.proxy.servers import Server, ServerLostError, State

# More of an answer than this is passed on as it arrives.
MAX_HELD_BYTES = 1 << 20
# These are hop-by-hop, or describe a body that the proxy encodes again.
_DROPPED_HEADERS = frozenset(
    {
        *("connection", "keep-alive", "proxy-authorization", "proxy-authenticate", "te", "trailer"),
        *("transfer-encoding", "upgrade", "expect", "host", "date", "server"),
        *("content-length", "content-encoding", "accept-encoding"),
    }
)
_REFUSALS, _ERRORS = (429, 503), (500, 502, 504)
_ABORTED = re.compile(rb'"finish_reason": ?"abort"|"status": ?"cancelled"')
_NO_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?0\b')


class Fault(StrEnum):
    """Why another server should get a request."""

    # The connection failed, or the server was given up.
    LOST = auto()
    # The server does not take the request: it is draining or full.
    REFUSED = auto()
    # The server took the request, and reported an error.
    FAILED = auto()


def forwarded_headers(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """Return the headers of a request or a response that pass through the proxy."""
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in _DROPPED_HEADERS)


class Call:
    """One HTTP request to one server. `held` is what has been read of its answer and not sent."""

    response: aiohttp.ClientResponse

    def __init__(self, server: Server) -> None:
        self.server, self.held = server, bytearray()
        self.fault: Fault | None = None
        # For the client, if the fault is LOST.
        self.loss = ""
        self.is_complete = self._is_open = False

    @property
    def is_stream(self) -> bool:
        """True if the answer is a stream of server-sent events."""
        return self.response.status == 200 and self.response.content_type == "text/event-stream"

    async def begin(
        self,
        request: web.Request,
        headers: CIMultiDict[str],
        body: Body,
        parts: Parts,
        keep_alive: Callable[["Call"], Awaitable[None]] | None = None,
    ) -> None:
        """Send the request, and read until the answer has begun, or has ended in a `fault`.

        With `keep_alive`, a stream begins at its first output, and `keep_alive` is called for each
        comment before that. Without it, a stream begins at its first bytes.
        """
        size = sum(map(len, parts))
        try:
            async with self.server.guard():
                self.response = await self.server.session.request(
                    request.method,
                    **self.server.target(request.rel_url.raw_path_qs),
                    data=body.payload(parts) if size else None,
                    headers=CIMultiDict([*headers.items(), ("Content-Length", str(size))]),
                    allow_redirects=False,
                )
                self._is_open = True
            if not self.is_stream:
                await self._read_rest()
                if self.is_complete and (status := self.response.status) in _REFUSALS + _ERRORS:
                    self.fault = Fault.REFUSED if status in _REFUSALS else Fault.FAILED
            elif keep_alive:
                await self._read_opening(keep_alive)
            else:
                await self.read()
        except ServerLostError as error:
            self.fault, self.loss = Fault.LOST, str(error)
        if self.fault:
            self.server.check_soon()

    async def check_for_abort(self) -> None:
        """Set `fault` if a stopping server has aborted the request, to which vLLM gives 200.

        An abort on a healthy server, after some tokens, is the operator's and stands.
        """
        if self.fault or not self.is_complete or self.is_stream or not _ABORTED.search(self.held):
            return
        if not _NO_TOKENS.search(self.held):
            await self.server.checked()
            if self.server.state is State.UP:
                return
        self.fault = Fault.REFUSED

    async def read(self) -> None:
        """Add the next bytes to `held`, or set `is_complete`. Raises ServerLostError."""
        async with self.server.guard():
            self.held += await self.response.content.readany()
        self.is_complete = self.response.content.at_eof()

    def close(self) -> None:
        """Close the connection of an unfinished answer, which cancels its request on the server."""
        if self._is_open:
            self.response.close()

    async def _read_rest(self) -> None:
        while not self.is_complete and len(self.held) < MAX_HELD_BYTES:
            await self.read()

    async def _read_opening(self, keep_alive: Callable[["Call"], Awaitable[None]]) -> None:
        start = 0
        while True:
            if (end := self.held.find(SEPARATOR, start)) < 0:
                if self.is_complete or len(self.held) >= MAX_HELD_BYTES:
                    return
                await self.read()
                continue
            end += len(SEPARATOR)
            match meaning_of(bytes(self.held[start:end])):
                case Meaning.OUTPUT:
                    return
                case Meaning.OPENING:
                    start = end
                case Meaning.COMMENT:
                    del self.held[start:end]
                    await keep_alive(self)
                case Meaning.FAILURE:
                    await self._read_rest()
                    self.fault = Fault.FAILED if self.is_complete else None
                    return
