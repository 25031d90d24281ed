"""Forwards one request through the P/D proxy, to a prefill and a decode server at the same time."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from vllm_piton.proxy import bodies
from vllm_piton.proxy.bodies import Body
from vllm_piton.proxy.servers import Engine, Pool, Server, ServerLostError

_DP_RANK_HEADER = "X-data-parallel-rank"
# These are hop-by-hop, or describe a body that the proxy encodes again.
_DROPPED_HEADERS = frozenset(
    {
        *("connection", "keep-alive", "proxy-authorization", "proxy-authenticate", "te", "trailer"),
        *("transfer-encoding", "upgrade", "expect", "host", "date", "server"),
        *("content-length", "content-encoding", "accept-encoding"),
    }
)


def _forwarded_headers(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in _DROPPED_HEADERS)


def error_response(status: int, message: str) -> web.Response:
    """Return an HTTP error response in the format of the OpenAI API."""
    return web.json_response(bodies.error(status, message), status=status)


class _Upstream(NamedTuple):
    """A server's response with its first bytes. Headers alone come before any token is computed."""

    response: aiohttp.ClientResponse
    first_chunk: bytes


class _RetryError(Exception):
    """`server` has failed before anything reached the client, so another can take the request."""

    def __init__(self, server: Server) -> None:
        self.server = server


class Forwarder(NamedTuple):
    """Sends one client's request to the least loaded servers, and relays the response."""

    session: aiohttp.ClientSession
    prefill_pool: Pool
    decode_pool: Pool
    request: web.Request

    async def run(self, body: Body | None) -> web.StreamResponse:
        """Forward the request, retrying on other servers until the client's response has begun.

        A request without a `body` goes to a decode server alone.
        """
        failed = set[Server]()
        while decode := self.decode_pool.least_loaded(failed):
            use_prefill = body is not None and bodies.benefits_from_prefill(body)
            prefill = self.prefill_pool.least_loaded(failed) if use_prefill else None
            try:
                async with AsyncExitStack() as stack:
                    return await self._attempt(stack, body, prefill, decode)
            except _RetryError as error:
                failed.add(error.server)
        return error_response(503, "No decode server is up.")

    async def _attempt(
        self, stack: AsyncExitStack, body: Body | None, prefill: Engine | None, decode: Engine
    ) -> web.StreamResponse:
        """Call both servers. Leaving `stack` closes both calls, which cancels their requests."""
        prefill_task = None
        if prefill and body is not None:
            prefill_body, body = bodies.split_request(body, prefill.engine_token)
            # A prefill's cost goes by the prompt's length, which the body's size stands for.
            load = self.request.content.total_bytes
            prefill_task = self._start(stack, self.prefill_pool, prefill, load, prefill_body)
        decode_task = self._start(stack, self.decode_pool, decode, 1, body)
        if prefill and prefill_task:
            await asyncio.wait([prefill_task, decode_task], return_when=asyncio.FIRST_COMPLETED)
            if (
                prefill_task.done()
                and (status := (upstream := prefill_task.result()).response.status) >= 400
            ):
                if status >= 500 or status == 429:
                    raise _RetryError(prefill.server)
                return await self._relay(prefill.server, upstream)
        return await self._relay(decode.server, await decode_task)

    def _start(
        self, stack: AsyncExitStack, pool: Pool, engine: Engine, load: int, body: Body | None
    ) -> asyncio.Task[_Upstream]:
        """Start a call to `engine` as a task, and count `load` against it until it is over."""

        async def close() -> None:
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled() and not task.exception():
                task.result().response.close()

        remove_load = pool.add_load(engine, load)
        task = asyncio.create_task(self._call(engine, body))
        if pool is self.prefill_pool:
            task.add_done_callback(lambda _: remove_load())
        else:
            stack.callback(remove_load)
        stack.push_async_callback(close)
        return task

    async def _call(self, engine: Engine, body: Body | None) -> _Upstream:
        server, headers, response = engine.server, _forwarded_headers(self.request.headers), None
        if server.role == "prefill":
            headers.popall(_DP_RANK_HEADER, None)
            headers.update({_DP_RANK_HEADER: engine.dp_rank} if engine.dp_rank else {})
        if body is not None:
            headers["Content-Type"] = "application/json"
        try:
            async with server.guard():
                response = await self.session.request(
                    self.request.method,
                    server.url + self.request.rel_url.raw_path_qs,
                    data=None if body is None else json.dumps(body).encode(),
                    headers=headers,
                    allow_redirects=False,
                )
                upstream, response = _Upstream(response, await response.content.readany()), None
                return upstream
        except ServerLostError as error:
            if isinstance(error.__cause__, aiohttp.ClientConnectorError):
                server.drop(str(error.__cause__))
            raise _RetryError(server) from None
        finally:
            if response:
                response.close()

    async def _relay(self, server: Server, upstream: _Upstream) -> web.StreamResponse:
        (source, chunk), headers = upstream, _forwarded_headers(upstream.response.headers)
        if source.content_type != "text/event-stream":
            try:
                async with server.guard():
                    content = chunk + await source.content.read()
            except ServerLostError:
                raise _RetryError(server) from None
            return web.Response(body=content, status=source.status, headers=headers)

        response = web.StreamResponse(status=source.status, headers=headers)
        with suppress(ConnectionError):
            await response.prepare(self.request)
            try:
                while chunk:
                    await response.write(chunk)
                    async with server.guard():
                        chunk = await source.content.readany()
            except ServerLostError as error:
                event = json.dumps(bodies.error(502, str(error)))
                await response.write(f"\n\ndata: {event}\n\ndata: [DONE]\n\n".encode())
            await response.write_eof()
        return response
