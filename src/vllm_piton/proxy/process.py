"""The proxy as a process: it listens, drains on a signal, and exits."""

import asyncio
import logging
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import uvloop
from aiohttp import web

from vllm_piton.errors import StartupError
from vllm_piton.proxy.app import Proxy
from vllm_piton.proxy.fleet import running_fleet
from vllm_piton.proxy.heap import sweep_heap
from vllm_piton.proxy.settings import ProxySettings

# Whoever presses Ctrl-C is waiting.
_INTERRUPT_SECONDS = 3
# uvicorn's.
_BACKLOG = 2048
_logger = logging.getLogger("piton.proxy")


@asynccontextmanager
async def listening(settings: ProxySettings) -> AsyncIterator[Proxy]:
    """Yield a proxy that is serving. Raises StartupError if it cannot start."""
    async with running_fleet(settings) as fleet:
        proxy = Proxy(fleet)
        runner = web.AppRunner(
            proxy.application(), handler_cancellation=True, access_log=None, shutdown_timeout=0.5
        )
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, settings.host, settings.port, backlog=_BACKLOG).start()
            except (OSError, UnicodeError) as error:
                raise StartupError(
                    f"The proxy cannot listen on {settings.host!r}, port {settings.port} "
                    f"({error}). Change --host or --port."
                ) from None
            yield proxy
        finally:
            await proxy.end_open_requests()
            await runner.cleanup()


async def _serve(settings: ProxySettings) -> None:
    signals = asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with listening(settings) as proxy:
        _logger.info("The proxy listens on %s, port %d.", settings.host, settings.port)
        sweeper, seconds = asyncio.create_task(sweep_heap()), settings.shutdown_timeout
        if await signals.get() == signal.SIGINT:
            seconds = min(seconds, _INTERRUPT_SECONDS)
        _logger.info("Draining %d open requests, for up to %g s.", proxy.open_requests, seconds)
        ends = asyncio.create_task(proxy.drain()), asyncio.create_task(signals.get())
        await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if proxy.open_requests:
            _logger.warning("%d open requests end with an error.", proxy.open_requests)
        sweeper.cancel()


def serve(settings: ProxySettings) -> None:
    """Run the proxy until SIGTERM or SIGINT. Raises StartupError if it cannot start."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # A request takes three sockets, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # asyncio's own loop allocates 256 KiB for each read, and shrinks that to the bytes read. The
    # remainders fragment glibc's heap, which then grows by about 0.4 KB a request.
    uvloop.run(_serve(settings))
