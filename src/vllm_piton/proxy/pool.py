"""The servers of one role: which of them are members, and which gets the next request."""

import asyncio
import logging
from collections.abc import Collection, Container, Iterator
from contextlib import contextmanager
from itertools import count

import aiohttp

from vllm_piton.proxy.affinity import Prefix, PrefixTable
from vllm_piton.proxy.servers import Address, Engine, Server, State

# A cached byte outweighs this many queued ones, since computing it again also delays the queue.
_AFFINITY_WEIGHT = 2
# The share of a request's work that is left if its prompt is cached: the KV transfer.
_MIN_WORK_SHARE = 1 / 8
_logger = logging.getLogger("piton.proxy")


class Pool:
    """All the prefill servers, or all the decode servers."""

    def __init__(self, role: str, session: aiohttp.ClientSession, frozen_timeout: float) -> None:
        self._role, self._session, self._frozen_timeout = role, session, frozen_timeout
        self.servers = list[Server]()
        # The members, and the servers that have left and still have open requests.
        self._watched = dict[Address, tuple[Server, asyncio.Task[None]]]()
        self._picks = count(1)

    def set_members(self, addresses: Collection[Address]) -> None:
        """Make these the servers that get new work. One that leaves finishes its open requests."""
        for address in addresses:
            if address not in self._watched:
                server = Server(self._role, address, self._session, self._frozen_timeout)
                self._watched[address] = server, asyncio.create_task(server.watch())
        members = [self._watched[address][0] for address in dict.fromkeys(addresses)]
        for server in set(self.servers) - set(members):
            _logger.info("The %s server %s has left.", self._role, server.address.url)
        self.servers = members
        for address, (server, watcher) in list(self._watched.items()):
            if address not in addresses and not server.open_requests:
                watcher.cancel()
                del self._watched[address]

    def close(self, message: str) -> None:
        """Stop the health checks, and end every open call with `message`."""
        for server, watcher in self._watched.values():
            watcher.cancel()
            server.give_up(message)
        self.servers, self._watched = [], {}

    def count(self, state: State) -> int:
        """Return how many members are in `state`."""
        return sum(server.state is state for server in self.servers)

    def pick(
        self,
        exclude: Container[Server] = (),
        avoid: Container[Server] = (),
        prefixes: list[Prefix] | None = None,
    ) -> Engine | None:
        """Return the engine that would finish a request first, or None if no server is up.

        A server in `avoid` is picked only if there is no other, and one in `exclude` never.
        """

        def rank(engine: Engine) -> tuple[bool, int, int]:
            cost = engine.work - _AFFINITY_WEIGHT * cached_bytes(engine, prefixes)
            return engine.server in avoid, cost, engine.last_picked

        usable = (x for x in self.servers if x.state is State.UP and x not in exclude)
        return min((engine for x in usable for engine in x.engines), key=rank, default=None)

    @contextmanager
    def using(
        self, engine: Engine, load: int = 1, prefixes: list[Prefix] | None = None
    ) -> Iterator[None]:
        """Count a request against an engine for the block, and remember its prompt's prefixes."""
        work = max(load - cached_bytes(engine, prefixes), int(load * _MIN_WORK_SHARE))
        if prefixes:
            engine.prefixes = engine.prefixes or PrefixTable()
            engine.prefixes.add(prefixes)
        engine.last_picked = next(self._picks)
        engine.load, engine.work = engine.load + load, engine.work + work
        engine.server.open_requests += 1
        try:
            yield
        finally:
            engine.load, engine.work = engine.load - load, engine.work - work
            engine.server.open_requests -= 1


def cached_bytes(engine: Engine, prefixes: list[Prefix] | None) -> int:
    """Return how many bytes of a prompt the engine probably has in its prefix cache."""
    return engine.prefixes.longest_match(prefixes) if engine.prefixes and prefixes else 0
