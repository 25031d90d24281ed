"""Sends an administrative request to every server, since each has its own adapters and caches."""

import asyncio
import json
from contextlib import closing, suppress

from aiohttp import web

from vllm_piton.proxy.apis import RequestError
from vllm_piton.proxy.bodies import Body
from vllm_piton.proxy.fleet import Fleet
from vllm_piton.proxy.pool import Pool
from vllm_piton.proxy.servers import Server
from vllm_piton.proxy.upstream import Call, forwarded_headers


async def broadcast(fleet: Fleet, request: web.Request, body: Body) -> web.Response:
    """Return every server's answer, under their status if they agree on it, and otherwise 502."""

    async def ask(pool: Pool, server: Server) -> tuple[int, dict[str, object]]:
        with pool.using(server.engines[0]), closing(Call(server)) as call:
            headers = forwarded_headers(request.headers)
            await call.begin(request, headers, body, [range(len(body.content))])
        status = 502 if call.loss else call.response.status
        content: object = call.loss or call.held.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            content = content if call.loss else json.loads(call.held)
        source = {"role": server.role, "url": server.address.url}
        return status, source | {"status": status, "body": content}

    if not fleet.servers:
        raise RequestError(503, "The proxy has no servers.")
    pools = fleet.prefill, fleet.decode
    results = await asyncio.gather(*(ask(pool, x) for pool in pools for x in pool.servers))
    statuses = {status for status, _ in results}
    answers = {"servers": [answer for _, answer in results]}
    return web.json_response(answers, status=statuses.pop() if len(statuses) == 1 else 502)
