"""Joins a client's WebSocket to one on a decode server, for `/v1/realtime`."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from vllm_piton.proxy.apis import RequestError
from vllm_piton.proxy.fleet import Fleet
from vllm_piton.proxy.servers import Server, ServerLostError
from vllm_piton.proxy.upstream import forwarded_headers

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
# uvicorn's limit.
_MAX_MESSAGE_BYTES = 16 << 20


async def relay_websocket(fleet: Fleet, request: web.Request) -> web.StreamResponse:
    """Pass messages both ways until one side closes. Only the handshake is retried."""
    client = web.WebSocketResponse(max_msg_size=_MAX_MESSAGE_BYTES, compress=False)
    if not client.can_prepare(request):
        raise RequestError(400, "This route takes only a WebSocket.")
    failed = set[Server]()
    while len(failed) <= fleet.settings.max_retries and (engine := fleet.decode.pick(failed)):
        failed.add(server := engine.server)
        with fleet.decode.using(engine):
            if (upstream := await _connect(server, request)) is not None:
                await _join(request, client, server, upstream)
                return client
    raise RequestError(503, "No decode server is up.")


async def _connect(server: Server, request: web.Request) -> aiohttp.ClientWebSocketResponse | None:
    """Return a socket, or None if another server should be tried."""
    headers = forwarded_headers(request.headers).items()
    with suppress(ServerLostError):
        async with server.guard():
            try:
                return await server.session.ws_connect(
                    **server.target(request.rel_url.raw_path_qs),
                    headers=[
                        (k, v) for k, v in headers if not k.lower().startswith("sec-websocket")
                    ],
                    max_msg_size=_MAX_MESSAGE_BYTES,
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                )
            except aiohttp.WSServerHandshakeError as error:
                if 400 <= error.status < 500:
                    raise RequestError(error.status, "The server refused the WebSocket.") from None
    return None


async def _join(
    request: web.Request, client: web.WebSocketResponse, server: Server, upstream: _Socket
) -> None:
    tasks = list[asyncio.Task[int]]()
    code: int = WSCloseCode.INTERNAL_ERROR
    try:
        await client.prepare(request)
        tasks = [asyncio.create_task(_pump(*x)) for x in ((client, upstream), (upstream, client))]
        with suppress(ServerLostError):
            async with server.guard():
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            code = done.pop().result()
        await client.close(code=code)
    finally:
        await upstream.close(code=code)
        for task in tasks:
            task.cancel()


async def _pump(source: _Socket, target: _Socket) -> int:
    """Copy messages until `source` ends, and return the code with which to close `target`."""
    with suppress(ConnectionError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            is_text = message.type is WSMsgType.TEXT
            await (target.send_str if is_text else target.send_bytes)(message.data)
        if message.type is WSMsgType.CLOSE:
            return message.data or WSCloseCode.OK
    return WSCloseCode.INTERNAL_ERROR
