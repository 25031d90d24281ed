"""All the servers behind the proxy, and the tasks that keep their list and their health current."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from vllm_piton.proxy import discovery
from vllm_piton.proxy.discovery import Discovery
from vllm_piton.proxy.pool import Pool
from vllm_piton.proxy.servers import LATE_SECONDS, Server
from vllm_piton.proxy.settings import ProxySettings

# Below uvicorn's 5 s, so that no request is sent on a connection just as the server closes it.
_KEEP_ALIVE_SECONDS = 2
SHUTTING_DOWN = "The proxy is shutting down."


class Fleet:
    """The prefill pool and the decode pool."""

    def __init__(self, settings: ProxySettings, session: aiohttp.ClientSession) -> None:
        self.settings, self._discovery = settings, Discovery(settings)
        self.prefill = Pool("prefill", session, settings.frozen_timeout)
        self.decode = Pool("decode", session, settings.frozen_timeout)
        self.is_closed = False

    @property
    def servers(self) -> list[Server]:
        """The members of both pools."""
        return self.prefill.servers + self.decode.servers

    async def refresh(self) -> None:
        """Let servers join and leave."""
        prefill, decode = await self._discovery.servers()
        if not self.is_closed:
            self.prefill.set_members(prefill)
            self.decode.set_members(decode)

    def close(self) -> None:
        """End every open call with an error, and leave no server for a retry."""
        self.is_closed = True
        self.prefill.close(SHUTTING_DOWN)
        self.decode.close(SHUTTING_DOWN)


@asynccontextmanager
async def running_fleet(settings: ProxySettings) -> AsyncIterator[Fleet]:
    """Yield a fleet whose servers have had their first health check. Raises StartupError."""

    async def follow() -> None:
        while True:
            await asyncio.sleep(discovery.INTERVAL_SECONDS)
            await fleet.refresh()

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(sock_connect=LATE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    ) as session:
        fleet = Fleet(settings, session)
        await fleet.refresh()
        follower = asyncio.create_task(follow())
        try:
            await asyncio.gather(*(server.checked() for server in fleet.servers))
            yield fleet
        finally:
            follower.cancel()
            fleet.close()
