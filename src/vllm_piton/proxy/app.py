"""The proxy's routes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from vllm_piton.errors import StartupError
from vllm_piton.proxy import bodies
from vllm_piton.proxy.forwarding import Forwarding, refusal
from vllm_piton.proxy.servers import Pool

LARGEST_REQUEST = 64 << 20
# As nginx logs a client that has gone.
_CANCELLED = 499
# Below uvicorn's 5, so that no request meets a connection as it closes.
_KEEP_ALIVE_SECONDS = 2


class Proxy(Collector):
    _session: aiohttp.ClientSession

    def __init__(self, prefill: Sequence[str], decode: Sequence[str]) -> None:
        self._pools = Pool("prefill", prefill), Pool("decode", decode)
        self._servers = [server for pool in self._pools for server in pool.servers]
        self._registry = own = CollectorRegistry()
        own.register(self)
        self._answers = Counter(
            "piton_proxy_requests", "Requests.", ["route", "status"], registry=own
        )
        self._seconds = Histogram(
            "piton_proxy_request_seconds",
            "The time of a request, to its last byte.",
            ["route"],
            buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300),
            registry=own,
        )

    def application(self) -> web.Application:
        app = web.Application(client_max_size=LARGEST_REQUEST, middlewares=[self._counted])
        app.cleanup_ctx.append(self._running)
        app.add_routes(
            [
                web.post("/v1/completions", self._generate),
                web.post("/v1/chat/completions", self._generate),
                web.get("/v1/models", self._models),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
            ]
        )
        return app

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["role", "url"]
        up = GaugeMetricFamily("piton_proxy_server_up", "Whether it is alive.", labels=labels)
        meaning = "Open requests on a decode server, and their bytes on a prefill server."
        load = GaugeMetricFamily("piton_proxy_server_load", meaning, labels=labels)
        engines = [engine for pool in self._pools for engine in pool.engines.values()]
        for each in self._servers:
            up.add_metric([each.role, each.url], each.is_alive)
            load.add_metric([each.role, each.url], sum(e.load for e in engines if e.server is each))
        yield from (up, load)

    async def _running(self, _: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as self._session:
            await asyncio.gather(*(each.check(self._session) for each in self._servers))
            watching = [asyncio.create_task(each.watch(self._session)) for each in self._servers]
            yield
            for each in watching:
                each.cancel()

    @web.middleware
    async def _counted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        route = "other" if request.match_info.http_exception else request.path
        began, status = time.monotonic(), 500
        try:
            try:
                response = await handler(request)
            except web.HTTPException as error:
                response = refusal(error.status, error.text or error.reason)
            status = response.status
            return response
        except asyncio.CancelledError:
            status = _CANCELLED
            raise
        finally:
            self._answers.labels(route, status).inc()
            self._seconds.labels(route).observe(time.monotonic() - began)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            body = bodies.parse_request(await request.read())
        except ValueError as error:
            return refusal(400, str(error))
        return await Forwarding(self._session, *self._pools, request).run(body)

    async def _models(self, request: web.Request) -> web.StreamResponse:
        return await Forwarding(self._session, *self._pools, request).run(None)

    async def _health(self, _: web.Request) -> web.Response:
        prefill, decode = (sum(each.is_alive for each in pool.servers) for pool in self._pools)
        return web.json_response(
            {"prefill": prefill, "decode": decode}, status=200 if decode else 503
        )

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(self._registry), headers=headers)


def serve(prefill: Sequence[str], decode: Sequence[str], host: str, port: int) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    app = Proxy(prefill, decode).application()
    try:
        web.run_app(
            app,
            host=host,
            port=port,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=3,
        )
    except OSError as error:
        raise StartupError(
            f"The proxy cannot listen on {host!r}, port {port} ({error}). Change --host or --port."
        ) from None
