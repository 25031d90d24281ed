"""Stand-ins for vLLM servers, and a proxy in front of them, in the test's own event loop."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import wraps
from typing import NamedTuple

import aiohttp
import uvloop
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import free_port
from vllm_piton.proxy.process import listening
from vllm_piton.proxy.settings import ProxySettings

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FIRST, DONE = b"data: 1\n\n", b"data: [DONE]\n\n"
WHOLE_STREAM = (FIRST + DONE).decode()


def async_test(test):
    return wraps(test)(lambda **kwargs: uvloop.run(asyncio.wait_for(test(**kwargs), 60)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


class Received(NamedTuple):
    path: str
    headers: object
    # Parsed if it is JSON.
    body: object


class FakeServer:
    """A stand-in for a vLLM server, with `engines` DP ranks on `/query`.

    It waits for `awake` before any route, `respond` before a response or a stream's first output,
    and `finish_stream` before the last event. `health` is None, or the body of a 503. A `handler`
    answers in its place.
    """

    def __init__(self, engines=0, host="127.0.0.1", port=None):
        self.host, self.port = host, port or free_port()
        self.url = f"http://{host}:{self.port}"
        self.calls, self.cancelled, self.status, self.engines = [], 0, 200, engines
        self.health, self.handler, self.engine_name = None, None, "engine"
        self.opening, self.first = b"", FIRST
        self.respond, self.finish_stream, self.awake = (asyncio.Event() for _ in range(3))
        for event in (self.respond, self.finish_stream, self.awake):
            event.set()

    @property
    def answer(self):
        return json.dumps({"by": self.url})

    async def start(self, **options):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        self.site = web.TCPSite(self._runner, self.host, self.port, **options)
        await self.site.start()

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        await self.awake.wait()
        if request.path == "/health":
            response = web.json_response(self.health, status=200 if self.health is None else 503)
            # So that the next check sees whether the server still listens.
            response.force_close()
            return response
        if request.path == "/query":
            engines = {n: {"engine_id": f"{self.engine_name} {n}"} for n in range(self.engines)}
            return web.json_response(
                engines or {"detail": "Not Found"}, status=200 if engines else 404
            )
        body = await request.read()
        body = json.loads(body) if request.content_type == "application/json" else body
        self.calls.append(Received(request.raw_path, request.headers, body))
        try:
            return await (self.handler or self._generate)(request, body)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def _generate(self, request, body):
        if not (isinstance(body, dict) and body.get("stream")) or self.status != 200:
            await self.respond.wait()
            return web.json_response(text=self.answer, status=self.status, headers={"X-Own": "1"})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(self.opening)
        for event, data in ((self.respond, self.first), (self.finish_stream, DONE)):
            await event.wait()
            await response.write(data)
        return response


@asynccontextmanager
async def started(*servers):
    async with AsyncExitStack() as stack:
        for server in servers:
            await server.start()
            stack.push_async_callback(server.stop)
        yield


@asynccontextmanager
async def client_of(**settings):
    """Yield a client session on a new proxy."""
    port = free_port()
    async with (
        listening(ProxySettings(port=port, **settings)),
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client,
    ):
        yield client


@asynccontextmanager
async def proxy_client(prefills, decodes, **settings):
    prefill, decode = (tuple(server.url for server in group) for group in (prefills, decodes))
    async with (
        started(*prefills, *decodes),
        client_of(prefill=prefill, decode=decode, **settings) as client,
    ):
        yield client


async def post(client, path=COMPLETIONS, headers=None, **body):
    async with client.post(path, json=body, headers=headers) as response:
        return response.status, await response.text()


async def open_stream(client, path=COMPLETIONS, **body):
    """Return a stream's response once its first output has arrived."""
    response = await client.post(path, json=body | {"stream": True})
    await response.content.readuntil(FIRST)
    return response


async def metric(client, name, **labels):
    """Return the sum of a proxy metric's samples that have these labels."""
    families = text_string_to_metric_families(await (await client.get("/metrics")).text())
    return sum(
        x.value
        for family in families
        for x in family.samples
        if x.name == f"piton_proxy_{name}" and labels.items() <= x.labels.items()
    )


async def until_metric(client, value, name, **labels):
    while await metric(client, name, **labels) != value:
        await asyncio.sleep(0.02)


async def until_state(client, server, state):
    await until_metric(client, 1, "server_state", url=server.url, state=state)


async def wait_until_healthy(client, **counts):
    while not counts.items() <= (await (await client.get("/health")).json()).items():
        await asyncio.sleep(0.02)
