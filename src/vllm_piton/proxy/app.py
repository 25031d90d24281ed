"""The proxy's HTTP application: its own routes, and the way in to all the others."""

import asyncio
import time
from contextlib import suppress

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from vllm_piton.proxy import routes
from vllm_piton.proxy.api_key import check_api_key
from vllm_piton.proxy.apis import RequestError
from vllm_piton.proxy.bodies import BodyBudget, Parts
from vllm_piton.proxy.broadcast import broadcast
from vllm_piton.proxy.disaggregation import Generation, without_transfer_params
from vllm_piton.proxy.fleet import SHUTTING_DOWN, Fleet
from vllm_piton.proxy.forwarding import Forwarder
from vllm_piton.proxy.json_fields import find_fields
from vllm_piton.proxy.metrics import Metrics
from vllm_piton.proxy.routes import Kind, Route
from vllm_piton.proxy.servers import State
from vllm_piton.proxy.websocket import relay_websocket

# The status that nginx logs for a client that has disconnected.
_CLIENT_CLOSED = 499
# How long the requests that outlast a drain get to send their errors.
_LAST_WORDS_SECONDS = 1


class Proxy:
    """Routes the requests of vLLM's HTTP APIs to a fleet's servers."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, settings = fleet, fleet.settings
        self._budget = BodyBudget(settings.max_body_bytes, settings.max_open_body_bytes)
        self._metrics = Metrics(fleet, self._budget)
        self.open_requests, self._is_draining = 0, False
        self._idle = asyncio.Event()
        self._idle.set()

    def application(self) -> web.Application:
        """Return the aiohttp application."""
        app = web.Application()
        app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        return app

    async def drain(self) -> None:
        """Refuse new requests from now on, and wait until the open ones have finished."""
        self._is_draining = True
        await self._idle.wait()

    async def end_open_requests(self) -> None:
        """End the open requests with an error, and give them a moment to send it."""
        self._fleet.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), _LAST_WORDS_SECONDS)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        """Answer a request, and count and time it."""
        is_own, allowed = request.path in routes.OWN, self._fleet.settings.allowed_routes
        route = routes.find_route(request.method, request.path, allowed)
        name, began, status = request.path if is_own else route.name, time.monotonic(), 500
        try:
            try:
                response = self._own(request.path) if is_own else await self._admit(request, route)
            except RequestError as error:
                response = route.api.error_response(error.status, str(error))
            if self._is_draining:
                response.force_close()
            status = response.status
            return response
        except asyncio.CancelledError:
            status = _CLIENT_CLOSED
            raise
        finally:
            self._metrics.requests.labels(name, status).inc()
            self._metrics.latency.labels(name).observe(time.monotonic() - began)

    async def _admit(self, request: web.Request, route: Route) -> web.StreamResponse:
        if route.kind is Kind.UNKNOWN:
            raise RequestError(404, "There is no such route.")
        if route.kind is Kind.FORBIDDEN:
            raise RequestError(403, f"The proxy was started without --allow-route {route.name}.")
        if self._is_draining:
            raise RequestError(503, SHUTTING_DOWN)
        if not all(name.isascii() and _is_utf8(value) for name, value in request.headers.items()):
            raise RequestError(400, "The request's headers must be in UTF-8.")
        self.open_requests += 1
        self._idle.clear()
        try:
            return await self._forward(request, route)
        finally:
            self.open_requests -= 1
            if not self.open_requests:
                self._idle.set()

    async def _forward(self, request: web.Request, route: Route) -> web.StreamResponse:
        await check_api_key(self._fleet, request)
        if route.kind is Kind.WEBSOCKET:
            return await relay_websocket(self._fleet, request)
        with self._budget.body() as body:
            await body.read(request)
            if route.kind is Kind.ADMINISTRATIVE:
                return await broadcast(self._fleet, request, body)
            content: Generation | Parts = [range(len(body.content))]
            if route.kind is Kind.DISAGGREGATED:
                content = Generation(route.api, await find_fields(body.content))
            elif route.kind is Kind.FILTERED:
                content = await without_transfer_params(await find_fields(body.content))
            return await Forwarder(self._fleet, self._metrics, request, route, body, content).run()

    def _own(self, path: str) -> web.Response:
        if path == "/metrics":
            headers = {"Content-Type": CONTENT_TYPE_LATEST}
            return web.Response(body=generate_latest(self._metrics.registry), headers=headers)
        if path == "/live":
            return web.json_response({"status": "ok"})
        prefill, decode = self._fleet.prefill, self._fleet.decode
        # Requests wait for a late server, so the proxy still takes them.
        status = "ok" if decode.count(State.UP) or decode.count(State.LATE) else "unavailable"
        status = "draining" if self._is_draining else status
        counts = {"prefill": prefill.count(State.UP), "decode": decode.count(State.UP)}
        return web.json_response({"status": status} | counts, status=200 if status == "ok" else 503)


def _is_utf8(header: str) -> bool:
    """aiohttp reads other bytes as surrogates, which its client cannot send on."""
    return header.isascii() or not any("\ud800" <= x <= "\udfff" for x in header)
