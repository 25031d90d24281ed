"""One request's way through a prefill and a decode server."""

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

_RANK = "X-data-parallel-rank"
# They are about one connection, or about bytes that the proxy makes anew.
_NOT_PASSED_ON = frozenset(
    {
        *("connection", "keep-alive", "proxy-authorization", "proxy-authenticate", "te", "trailer"),
        *("transfer-encoding", "upgrade", "expect", "host", "date", "server"),
        *("content-length", "content-encoding", "accept-encoding"),
    }
)


def passed_on(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in _NOT_PASSED_ON)


def refusal(status: int, message: str) -> web.Response:
    return web.json_response(bodies.error(status, message), status=status)


class _Begun(NamedTuple):
    """An answer, up to its first bytes. A stream's headers come before anything is computed."""

    answer: aiohttp.ClientResponse
    first: bytes


class _RetryError(Exception):
    """Nothing has reached the client, and this server is not to be tried again for it."""

    def __init__(self, server: Server) -> None:
        self.server = server


class Forwarding(NamedTuple):
    session: aiohttp.ClientSession
    prefills: Pool
    decodes: Pool
    request: web.Request

    async def run(self, body: Body | None) -> web.StreamResponse:
        """Without a body, it is only for a decode server."""
        failed = set[Server]()
        while decode := self.decodes.least_loaded(failed):
            splits = body is not None and bodies.gains_from_prefill(body)
            prefill = self.prefills.least_loaded(failed) if splits else None
            try:
                async with AsyncExitStack() as stack:
                    return await self._attempt(stack, body, prefill, decode)
            except _RetryError as error:
                failed.add(error.server)
        return refusal(503, "No decode server is up.")

    async def _attempt(
        self, stack: AsyncExitStack, body: Body | None, prefill: Engine | None, decode: Engine
    ) -> web.StreamResponse:
        """Leaving `stack` closes both calls, which is how a server learns of a cancellation."""
        prefilling = None
        if prefill and body is not None:
            for_prefill, body = bodies.split_request(body, prefill.card)
            # A prompt's cost goes by its length.
            load = self.request.content.total_bytes
            prefilling = self._start(stack, self.prefills, prefill, load, for_prefill)
        decoding = self._start(stack, self.decodes, decode, 1, body)
        if prefill and prefilling:
            await asyncio.wait([prefilling, decoding], return_when=asyncio.FIRST_COMPLETED)
            if (
                prefilling.done()
                and (status := (begun := prefilling.result()).answer.status) >= 400
            ):
                if status >= 500 or status == 429:
                    raise _RetryError(prefill.server)
                return await self._relay(prefill.server, begun)
        return await self._relay(decode.server, await decoding)

    def _start(
        self, stack: AsyncExitStack, pool: Pool, engine: Engine, load: int, body: Body | None
    ) -> asyncio.Task[_Begun]:
        async def close() -> None:
            call.cancel()
            await asyncio.wait([call])
            if not call.cancelled() and not call.exception():
                call.result().answer.close()

        unload = pool.load(engine, load)
        call = asyncio.create_task(self._call(engine, body))
        if pool is self.prefills:
            call.add_done_callback(lambda _: unload())
        else:
            stack.callback(unload)
        stack.push_async_callback(close)
        return call

    async def _call(self, engine: Engine, body: Body | None) -> _Begun:
        server, headers, answer = engine.server, passed_on(self.request.headers), None
        if server.role == "prefill":
            headers.popall(_RANK, None)
            headers.update({_RANK: engine.rank} if engine.rank else {})
        if body is not None:
            headers["Content-Type"] = "application/json"
        try:
            async with server.calling():
                answer = await self.session.request(
                    self.request.method,
                    server.url + self.request.rel_url.raw_path_qs,
                    data=None if body is None else json.dumps(body).encode(),
                    headers=headers,
                    allow_redirects=False,
                )
                begun, answer = _Begun(answer, await answer.content.readany()), None
                return begun
        except ServerLostError as error:
            if isinstance(error.__cause__, aiohttp.ClientConnectorError):
                server.drop(str(error.__cause__))
            raise _RetryError(server) from None
        finally:
            if answer:
                answer.close()

    async def _relay(self, server: Server, begun: _Begun) -> web.StreamResponse:
        (answer, chunk), headers = begun, passed_on(begun.answer.headers)
        if answer.content_type != "text/event-stream":
            try:
                async with server.calling():
                    whole = chunk + await answer.content.read()
            except ServerLostError:
                raise _RetryError(server) from None
            return web.Response(body=whole, status=answer.status, headers=headers)

        response = web.StreamResponse(status=answer.status, headers=headers)
        with suppress(ConnectionError):
            await response.prepare(self.request)
            try:
                while chunk:
                    await response.write(chunk)
                    async with server.calling():
                        chunk = await answer.content.readany()
            except ServerLostError as error:
                event = json.dumps(bodies.error(502, str(error)))
                await response.write(f"\n\ndata: {event}\n\ndata: [DONE]\n\n".encode())
            await response.write_eof()
        return response
