"""One server behind the proxy: its health, and the end of its open calls when it is lost."""

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

import aiohttp
from xxhash import xxh32_hexdigest
from yarl import URL

from vllm_piton.proxy.affinity import PrefixTable

HEALTH_INTERVAL_SECONDS, LATE_SECONDS = 1, 5
_MAX_CHECK_BYTES = 1 << 20
_logger = logging.getLogger("piton.proxy")


class ServerLostError(Exception):
    """A call's connection failed, or its server was given up. The message is for the client."""


class State(StrEnum):
    """What the proxy knows of a server's health. Only a server that is up gets new work."""

    UP = auto()
    # It was up, and has not yet answered its health check. It may only be busy.
    LATE = auto()
    DRAINING = auto()
    FROZEN = auto()
    DOWN = auto()


class Address(NamedTuple):
    """A server's base URL. If its host is from DNS, `tls_name` is its certificate's name."""

    url: str
    tls_name: str | None = None


@dataclass(eq=False)
class Engine:
    """The unit of load balancing: one DP rank of a prefill server, or a whole decode server."""

    server: "Server"
    # Empty if the server chooses the rank itself.
    dp_rank: str = ""
    # The `engine_id` from a prefill server's `/query`, or "" if it gives none.
    token: str = ""
    # Open requests on a decode server, and their bytes on a prefill engine.
    load: int = 0
    # The same, less what the engine's prefix cache probably saves it.
    work: int = 0
    # When it was last picked, as a sequence number. It breaks ties in round-robin order.
    last_picked: int = 0
    prefixes: PrefixTable | None = None


class Server:
    """One vLLM server. `role` is "prefill" or "decode"."""

    def __init__(
        self, role: str, address: Address, session: aiohttp.ClientSession, frozen_timeout: float
    ) -> None:
        self.role, self.address, self.session = role, address, session
        self.state, self.engines = State.DOWN, [Engine(self)]
        # Four hex digits that every proxy derives alike.
        self.tag = xxh32_hexdigest(address.url.encode())[:4]
        self.open_requests = 0
        self._frozen_timeout, self._last_heard = frozen_timeout, time.monotonic()
        self._frozen_since = math.inf
        # Why calls to this server fail at once, or "".
        self._given_up = ""
        self._calls = set[asyncio.Timeout]()
        self._check_due, self._was_checked = asyncio.Event(), False
        self._check_waiters = list[asyncio.Event]()

    def target(self, path_and_query: str) -> dict[str, Any]:
        """Return the arguments of aiohttp's client that reach an encoded path on this server."""
        url = URL(str(URL(self.address.url)).rstrip("/") + path_and_query, encoded=True)
        return {"url": url, "server_hostname": self.address.tls_name}

    @asynccontextmanager
    async def guard(self) -> AsyncIterator[None]:
        """Raise ServerLostError if the server is given up, or a connection fails, in the block."""
        try:
            async with asyncio.timeout(0 if self._given_up else None) as call:
                self._calls.add(call)
                try:
                    yield
                finally:
                    self._calls.discard(call)
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self._set_state(State.DOWN, str(error))
            self.check_soon()
            raise ServerLostError(self._given_up or f"The {self.role} server was lost.") from None
        self._last_heard = time.monotonic()

    def give_up(self, message: str = "") -> None:
        """End the open calls, and any new ones until the server is healthy again."""
        self._given_up = message or f"The {self.role} server was lost."
        while self._calls:
            if not (call := self._calls.pop()).expired():
                call.reschedule(0)

    def check_soon(self) -> None:
        """Bring the next health check forward, because a request has failed."""
        self._check_due.set()

    async def checked(self) -> None:
        """Wait for a health check that starts after this call, until it would be late."""
        self._check_waiters.append(done := asyncio.Event())
        self.check_soon()
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), LATE_SECONDS)

    async def watch(self) -> None:
        """Check the server's health at intervals, until cancelled."""
        while True:
            self._check_due.clear()
            waiters, self._check_waiters = self._check_waiters, []
            await self._check()
            for done in waiters:
                done.set()
            # However many requests fail, a server gets at most ten times the usual checks.
            await asyncio.sleep(HEALTH_INTERVAL_SECONDS / 10)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEALTH_INTERVAL_SECONDS * 0.9):
                    await self._check_due.wait()

    async def _check(self) -> None:
        late = asyncio.get_running_loop().call_later(LATE_SECONDS, self._mark_late)
        state: State | None = State.DOWN
        silence = 0 if self._given_up else time.monotonic() - self._last_heard
        try:
            async with asyncio.timeout(max(self._frozen_timeout - silence, LATE_SECONDS)):
                state, cause = await self._ask()
        except aiohttp.ClientError as error:
            cause = str(error) or type(error).__name__
        except TimeoutError:
            state, cause = None, f"no answer in {self._frozen_timeout:g} s"
        finally:
            late.cancel()
        now = time.monotonic()
        if state is State.FROZEN:
            self._frozen_since = min(self._frozen_since, now)
        if state in (State.UP, State.DRAINING):
            self._given_up, self._last_heard, self._frozen_since = "", now, math.inf
        # A server that fails its check may still be finishing requests, as uvicorn does after it
        # has stopped listening. Only silence on all of them shows that it is not. An engine that is
        # said to be frozen may recover, and its server's keep-alive comments show nothing.
        elif now - min(self._last_heard, self._frozen_since) >= self._frozen_timeout:
            state = state or State.FROZEN
            self.give_up()
        if state:
            self._set_state(state, cause)

    async def _ask(self) -> tuple[State, str]:
        """Return the state that `/health` gives, and why. Also update a prefill's engines."""
        status, health = await self._get("/health")
        if status == 200:
            if self.role == "prefill":
                self._set_engines((await self._get("/query"))[1])
            return State.UP, ""
        said = health.get("status") if isinstance(health, dict) else None
        if said == "draining":
            return State.DRAINING, ""
        if said == "dead":
            self.give_up()
        if said in ("frozen", "dead"):
            return State.FROZEN if said == "frozen" else State.DOWN, f"it reports a {said} engine"
        return State.DOWN, f"/health has status {status}"

    async def _get(self, path: str) -> tuple[int, Any]:
        """Return the status of a route, and its JSON or None."""
        # The query keeps a passed check out of a Piton server's access log.
        target = self.target(f"{path}?from=piton-proxy")
        async with self.session.get(**target, allow_redirects=False) as response:
            content = b""
            while len(content) < _MAX_CHECK_BYTES and (piece := await response.content.readany()):
                content += piece
        with suppress(ValueError, RecursionError):
            return response.status, json.loads(content)
        return response.status, None

    def _set_engines(self, query: Any) -> None:
        """Take the engines from `/query`. One with a new token has restarted, and has no cache."""
        tokens = {}
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            tokens = {str(int(rank)): str(info["engine_id"]) for rank, info in query.items()}
        known = {(engine.dp_rank, engine.token): engine for engine in self.engines}
        self.engines = [
            known.get(key) or Engine(self, *key) for key in tokens.items() or [("", "")]
        ]

    def _mark_late(self) -> None:
        if self.state is State.UP:
            self._set_state(State.LATE, f"no answer in {LATE_SECONDS:g} s, so it gets no new work")

    def _set_state(self, state: State, cause: str) -> None:
        if state is not self.state or not self._was_checked:
            level = logging.WARNING if cause and self._was_checked else logging.INFO
            suffix = f": {cause}" if cause else "."
            _logger.log(
                level, "The %s server %s is %s%s", self.role, self.address.url, state, suffix
            )
        if state is State.DOWN:
            for engine in self.engines:
                engine.prefixes = None
        self.state, self._was_checked = state, True
