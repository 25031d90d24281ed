"""The P/D proxy's HTTP server: its routes and its Prometheus metrics."""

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
from vllm_piton.proxy.forwarding import Forwarder, error_response
from vllm_piton.proxy.servers import Pool

MAX_REQUEST_BYTES = 64 << 20
# The status that nginx logs for a client that has disconnected.
_CLIENT_CLOSED = 499
# Below uvicorn's 5 s, so that no request is sent on a connection just as the server closes it.
_KEEP_ALIVE_SECONDS = 2


class Proxy(Collector):
    """Routes OpenAI API requests to the prefill and decode servers at the given base URLs."""

    _session: aiohttp.ClientSession

    def __init__(self, prefill: Sequence[str], decode: Sequence[str]) -> None:
        self._pools = Pool("prefill", prefill), Pool("decode", decode)
        self._servers = [server for pool in self._pools for server in pool.servers]
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._requests = Counter(
            "piton_proxy_requests",
            "Finished requests, by route and HTTP status.",
            ["route", "status"],
            registry=registry,
        )
        self._latency = Histogram(
            "piton_proxy_request_seconds",
            "Request latency, to the last byte of the response.",
            ["route"],
            buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300),
            registry=registry,
        )

    def application(self) -> web.Application:
        """Return the aiohttp application, which checks the servers' health while it runs."""
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[self._record_metrics])
        app.cleanup_ctx.append(self._lifespan)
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
        """Yield the Prometheus gauges of each server's health and load."""
        labels = ["role", "url"]
        up = GaugeMetricFamily("piton_proxy_server_up", "1 for a healthy server.", labels=labels)
        meaning = "Open requests on a decode server, and their bytes on a prefill server."
        load = GaugeMetricFamily("piton_proxy_server_load", meaning, labels=labels)
        engines = [engine for pool in self._pools for engine in pool.engines.values()]
        for s in self._servers:
            up.add_metric([s.role, s.url], s.is_alive)
            load.add_metric([s.role, s.url], sum(e.load for e in engines if e.server is s))
        yield from (up, load)

    async def _lifespan(self, _: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as self._session:
            await asyncio.gather(*(server.check_health(self._session) for server in self._servers))
            tasks = [asyncio.create_task(server.watch(self._session)) for server in self._servers]
            yield
            for task in tasks:
                task.cancel()

    @web.middleware
    async def _record_metrics(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Count and time a request, and give aiohttp's own errors a JSON body."""
        route = "other" if request.match_info.http_exception else request.path
        began, status = time.monotonic(), 500
        try:
            try:
                response = await handler(request)
            except web.HTTPException as error:
                response = error_response(error.status, error.text or error.reason)
            status = response.status
            return response
        except asyncio.CancelledError:
            status = _CLIENT_CLOSED
            raise
        finally:
            self._requests.labels(route, status).inc()
            self._latency.labels(route).observe(time.monotonic() - began)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            body = bodies.parse_request(await request.read())
        except ValueError as error:
            return error_response(400, str(error))
        return await Forwarder(self._session, *self._pools, request).run(body)

    async def _models(self, request: web.Request) -> web.StreamResponse:
        return await Forwarder(self._session, *self._pools, request).run(None)

    async def _health(self, _: web.Request) -> web.Response:
        prefill, decode = (sum(server.is_alive for server in pool.servers) for pool in self._pools)
        return web.json_response(
            {"prefill": prefill, "decode": decode}, status=200 if decode else 503
        )

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(self._registry), headers=headers)


def serve(prefill: Sequence[str], decode: Sequence[str], host: str, port: int) -> None:
    """Run the P/D proxy until it is interrupted. Raises StartupError if it cannot listen."""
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
