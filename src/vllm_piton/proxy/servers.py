"""Health checks and load balancing for the prefill and decode servers behind the P/D proxy."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Container, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

import aiohttp

HEALTH_INTERVAL_SECONDS, HEALTH_TIMEOUT_SECONDS = 1, 5
_logger = logging.getLogger("piton.proxy")


class ServerLostError(Exception):
    """A server's connection failed, or it was dropped as unhealthy, during a call."""


@dataclass(eq=False)
class Server:
    """One vLLM server behind the proxy. `role` is "prefill" or "decode"."""

    role: str
    url: str
    is_alive: bool = False
    # By DP rank, from a prefill server's `/query`. Any other server has one engine with no name.
    engine_tokens: dict[str, str] = field(default_factory=lambda: {"": ""})
    _calls: set[asyncio.Timeout] = field(default_factory=set)

    def drop(self, cause: str) -> None:
        """Mark the server as down, and abort its open calls, which a frozen server never ends."""
        if self.is_alive:
            _logger.warning("The %s server %s is dropped: %s", self.role, self.url, cause)
        self.is_alive = False
        while self._calls:
            if not (call := self._calls.pop()).expired():
                call.reschedule(0)

    @asynccontextmanager
    async def guard(self) -> AsyncIterator[None]:
        """Raise ServerLostError if the server is dropped, or its connection fails, in the block."""
        try:
            async with asyncio.timeout(None if self.is_alive else 0) as call:
                self._calls.add(call)
                try:
                    yield
                finally:
                    self._calls.discard(call)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerLostError(f"The {self.role} server was lost.") from error

    async def check_health(self, session: aiohttp.ClientSession) -> None:
        """Update `is_alive` from `/health`, and a prefill server's engine tokens from `/query`."""
        try:
            async with asyncio.timeout(HEALTH_TIMEOUT_SECONDS):
                async with session.get(f"{self.url}/health") as health:
                    health.raise_for_status()
                if self.role == "prefill":
                    self.engine_tokens = await self._query_engine_tokens(session) or {"": ""}
        except (aiohttp.ClientError, TimeoutError) as error:
            return self.drop(str(error) or f"no response in {HEALTH_TIMEOUT_SECONDS} s")
        if not self.is_alive:
            _logger.info("The %s server %s is up.", self.role, self.url)
        self.is_alive = True
        return None

    async def watch(self, session: aiohttp.ClientSession) -> None:
        """Check the server's health at intervals, until cancelled."""
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_SECONDS)
            await self.check_health(session)

    async def _query_engine_tokens(self, session: aiohttp.ClientSession) -> dict[str, str]:
        async with session.get(f"{self.url}/query") as response:
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                engines = await response.json(content_type=None)
                return {str(int(rank)): str(info["engine_id"]) for rank, info in engines.items()}
        return {}


@dataclass(eq=False)
class Engine:
    """The unit of load balancing: one DP rank of a prefill server, or a whole decode server."""

    server: Server
    # Empty if the server chooses the rank itself.
    dp_rank: str
    # Open requests on a decode server, and their bytes on a prefill engine.
    load: int = 0
    # When it was last picked, as a sequence number. It breaks ties in round-robin order.
    last_picked: int = 0

    @property
    def engine_token(self) -> str:
        """The `remote_engine_id` of this prefill engine, or "" if its server gives none."""
        return self.server.engine_tokens.get(self.dp_rank, "")


class Pool:
    """All the servers of one role, prefill or decode, with the load of their engines."""

    def __init__(self, role: str, urls: Sequence[str]) -> None:
        self.servers = [Server(role, url) for url in dict.fromkeys(urls)]
        self.engines: dict[tuple[Server, str], Engine] = {}
        self._picks = count(1)

    def least_loaded(self, exclude: Container[Server] = ()) -> Engine | None:
        """Return the least loaded engine on a healthy server that is not excluded, if any."""
        alive = [
            self.engines.setdefault((server, rank), Engine(server, rank))
            for server in self.servers
            if server.is_alive and server not in exclude
            for rank in server.engine_tokens
        ]
        return min(alive, key=lambda engine: (engine.load, engine.last_picked), default=None)

    def add_load(self, engine: Engine, amount: int) -> Callable[[], None]:
        """Add to an engine's load, and return a function that removes the same amount."""

        def remove_load() -> None:
            engine.load -= amount

        engine.load, engine.last_picked = engine.load + amount, next(self._picks)
        return remove_load
