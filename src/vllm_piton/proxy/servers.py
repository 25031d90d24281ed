"""The servers behind the proxy: which are alive, and how much each has to do."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Container, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

import aiohttp

CHECK_SECONDS, ANSWER_SECONDS = 1, 5
_logger = logging.getLogger("piton.proxy")


class ServerLostError(Exception):
    pass


@dataclass(eq=False)
class Server:
    role: str
    url: str
    is_alive: bool = False
    # Of a prefill server, by the rank of each engine. One that tells none has a nameless engine.
    cards: dict[str, str] = field(default_factory=lambda: {"": ""})
    _calls: set[asyncio.Timeout] = field(default_factory=set)

    def drop(self, cause: str) -> None:
        """Also ends the calls that wait for it, which a frozen server never would."""
        if self.is_alive:
            _logger.warning("The %s server %s is dropped: %s", self.role, self.url, cause)
        self.is_alive = False
        while self._calls:
            if not (call := self._calls.pop()).expired():
                call.reschedule(0)

    @asynccontextmanager
    async def calling(self) -> AsyncIterator[None]:
        """Raises ServerLostError if the server is lost within the block."""
        try:
            async with asyncio.timeout(None if self.is_alive else 0) as call:
                self._calls.add(call)
                try:
                    yield
                finally:
                    self._calls.discard(call)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerLostError(f"The {self.role} server was lost.") from error

    async def check(self, session: aiohttp.ClientSession) -> None:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                async with session.get(f"{self.url}/health") as health:
                    health.raise_for_status()
                if self.role == "prefill":
                    self.cards = await self._read_cards(session) or {"": ""}
        except (aiohttp.ClientError, TimeoutError) as error:
            return self.drop(str(error) or f"no answer in {ANSWER_SECONDS} s")
        if not self.is_alive:
            _logger.info("The %s server %s is up.", self.role, self.url)
        self.is_alive = True
        return None

    async def watch(self, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self.check(session)

    async def _read_cards(self, session: aiohttp.ClientSession) -> dict[str, str]:
        async with session.get(f"{self.url}/query") as answer:
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                engines = await answer.json(content_type=None)
                return {str(int(rank)): str(own["engine_id"]) for rank, own in engines.items()}
        return {}


@dataclass(eq=False)
class Engine:
    server: Server
    rank: str
    load: int = 0
    last_turn: int = 0

    @property
    def card(self) -> str:
        return self.server.cards.get(self.rank, "")


class Pool:
    def __init__(self, role: str, urls: Sequence[str]) -> None:
        self.servers = [Server(role, url) for url in dict.fromkeys(urls)]
        self.engines: dict[tuple[Server, str], Engine] = {}
        self._turns = count(1)

    def least_loaded(self, without: Container[Server] = ()) -> Engine | None:
        alive = [
            self.engines.setdefault((server, rank), Engine(server, rank))
            for server in self.servers
            if server.is_alive and server not in without
            for rank in server.cards
        ]
        return min(alive, key=lambda engine: (engine.load, engine.last_turn), default=None)

    def load(self, engine: Engine, amount: int) -> Callable[[], None]:
        """Returns what takes it off again."""

        def unload() -> None:
            engine.load -= amount

        engine.load, engine.last_turn = engine.load + amount, next(self._turns)
        return unload
