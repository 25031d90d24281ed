"""Forwards one request to a prefill and a decode server at the same time, with retries."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack, ExitStack

from aiohttp import web

from vllm_piton.proxy.affinity import prefixes_of
from vllm_piton.proxy.bodies import Body, Parts
from vllm_piton.proxy.disaggregation import Generation, server_tag_in
from vllm_piton.proxy.fleet import SHUTTING_DOWN, Fleet
from vllm_piton.proxy.metrics import Metrics
from vllm_piton.proxy.pool import cached_bytes
from vllm_piton.proxy.reply import Reply
from vllm_piton.proxy.routes import Route
from vllm_piton.proxy.servers import Engine, Server, State
from vllm_piton.proxy.upstream import Call, Fault, forwarded_headers

_DP_RANK_HEADER = "X-data-parallel-rank"
_LATE_POLL_SECONDS = 0.1


class Forwarder:
    """Sends one client's request to the best servers, and relays the first answer that begins."""

    def __init__(
        self,
        fleet: Fleet,
        metrics: Metrics,
        request: web.Request,
        route: Route,
        body: Body,
        content: Generation | Parts,
    ) -> None:
        """Unless `content` is a `Generation`, it is the body to send to a decode server alone."""
        generation = content if isinstance(content, Generation) else None
        self._plain_parts = () if isinstance(content, Generation) else content
        self._fleet, self._metrics, self._request = fleet, metrics, request
        self._route, self._body, self._generation = route, body, generation
        self._reply = Reply(request, route.api)
        self._wants_prefill = bool(generation and generation.benefits_from_prefill())
        has_affinity = self._wants_prefill and fleet.settings.prefix_affinity
        self._prefixes = prefixes_of(generation.fields) if generation and has_affinity else None
        self._response_id = generation.previous_response_id if generation else route.response_id
        # The servers that do not get this request again, and those that are its last resort.
        self._excluded, self._avoided = set[Server](), set[Server]()

    async def run(self) -> web.StreamResponse:
        """Forward the request, and return its response, which may have been sent already."""
        response = await self._run()
        if self._reply.was_cut:
            self._metrics.cut_responses.labels(self._route.name).inc()
        return response

    async def _run(self) -> web.StreamResponse:
        retries, max_retries = 0, self._fleet.settings.max_retries
        # The latest call, and the latest fault, which says more than another server's 404.
        last: Call | None = None
        failed: Call | None = None
        while retries <= max_retries and (decode := await self._pick_decode()):
            if last and last.fault:
                self._metrics.retries.labels(last.server.role, last.fault).inc()
            # The last retry depends on one server only.
            use_prefill = self._wants_prefill and not 0 < retries == max_retries
            pool = self._fleet.prefill
            prefill = pool.pick(self._excluded, (), self._prefixes) if use_prefill else None
            async with AsyncExitStack() as stack:
                last = await self._attempt(stack, prefill, decode)
                if not last.fault and not (self._response_id and last.response.status == 404):
                    return await self._reply.relay(last)
            if last.fault:
                retries, failed = retries + 1, last
            self._blame(last, prefill)
        if self._fleet.is_closed:
            return await self._reply.error(503, SHUTTING_DOWN)
        if self._response_id and any(x.state is not State.UP for x in self._owners()):
            return await self._reply.error(503, "The server that stores this response is not up.")
        last = failed or last
        if last and (retries > max_retries or (not last.loss and last.server.role == "decode")):
            return await self._reply.relay(last)
        return await self._reply.error(503, "No decode server is up.")

    def _blame(self, call: Call, prefill: Engine | None) -> None:
        """Keep the next attempt away from the servers that may have caused this one's failure."""
        is_decode = call.server.role == "decode"
        # A decode server also fails if its KV cache does not arrive.
        shares_blame = prefill and is_decode and call.fault in (Fault.FAILED, Fault.LOST)
        if prefill and shares_blame:
            self._excluded.add(prefill.server)
        # A connection can break while its server is sound.
        may_be_sound = is_decode and (shares_blame or call.fault is Fault.LOST)
        (self._avoided if may_be_sound else self._excluded).add(call.server)

    def _owners(self) -> list[Server]:
        """Return the decode servers with the tag that is in the stored response's id."""
        tag = server_tag_in(self._response_id)
        return [x for x in self._fleet.decode.servers if x.tag == tag and x not in self._excluded]

    async def _pick_decode(self) -> Engine | None:
        """Return a decode server, or None. If only late ones will do, wait for their verdict."""
        pool, deadline = self._fleet.decode, time.monotonic() + self._fleet.settings.frozen_timeout
        # To read or cancel a response is no new work.
        usable = (State.UP,) if self._generation else (State.UP, State.DRAINING)
        while True:
            owners = self._owners() if self._response_id else []
            if owner := next((x for x in owners if x.state in usable), None):
                return owner.engines[0]
            if not any(x.state is State.LATE for x in owners):
                if engine := pool.pick(self._excluded, self._avoided):
                    return engine
                if not any(x.state is State.LATE and x not in self._excluded for x in pool.servers):
                    return None
            if time.monotonic() > deadline:
                return None
            await asyncio.sleep(_LATE_POLL_SECONDS)

    async def _attempt(self, stack: AsyncExitStack, prefill: Engine | None, decode: Engine) -> Call:
        """Return the call that decides this attempt. Leaving `stack` cancels both requests."""
        stack.enter_context(self._fleet.decode.using(decode))
        call, prefill_task = Call(decode.server), None
        stack.callback(call.close)
        if not self._generation:
            await self._call_decode(call, self._plain_parts)
        elif not prefill:
            await self._call_decode(call, self._generation.for_decode_alone(decode.server.tag))
        else:
            prefill_parts, parts = self._generation.split(prefill.token, decode.server.tag)
            prefill_call = Call(prefill.server)
            prefill_task = self._start_prefill(stack, prefill_call, prefill, prefill_parts)
            decode_task = _start(stack, self._call_decode(call, parts))
            await asyncio.wait([prefill_task, decode_task], return_when=asyncio.FIRST_COMPLETED)
            if not decode_task.done():
                prefill_task.result()
                if prefill_call.fault or prefill_call.response.status >= 400:
                    decode_task.cancel()
                    return prefill_call
            await decode_task
        if not call.fault and call.response.status == 200:
            # No retry will need the body. The prefill goes on: a request may have more prompts.
            if prefill_task:
                prefill_task.add_done_callback(lambda _: self._body.release())
            else:
                self._body.release()
        return call

    async def _call_decode(self, call: Call, parts: Parts) -> None:
        headers = forwarded_headers(self._request.headers)
        if not self._generation:
            return await call.begin(self._request, headers, self._body, parts)
        headers["Content-Type"] = "application/json"
        # The client of a background request needs its first event, which has the id, at once.
        keep_alive = None if self._generation.is_background else self._reply.keep_alive
        await call.begin(self._request, headers, self._body, parts, keep_alive)
        return await call.check_for_abort()

    def _start_prefill(
        self, stack: AsyncExitStack, call: Call, engine: Engine, parts: Parts
    ) -> asyncio.Task[None]:
        headers = forwarded_headers(self._request.headers)
        headers["Content-Type"] = "application/json"
        headers.popall(_DP_RANK_HEADER, None)
        headers.update({_DP_RANK_HEADER: engine.dp_rank} if engine.dp_rank else {})
        # A prefill's cost goes by the prompt's length, which the body's size stands for.
        size = len(self._body.content)
        self._metrics.prefill_bytes.inc(size)
        self._metrics.prefill_matched_bytes.inc(cached_bytes(engine, self._prefixes))
        load = stack.enter_context(ExitStack())
        load.enter_context(self._fleet.prefill.using(engine, size, self._prefixes))
        stack.callback(call.close)

        async def prefill() -> None:
            with load:
                await call.begin(self._request, headers, self._body, parts)
                await call.check_for_abort()

        return _start(stack, prefill())


def _start(stack: AsyncExitStack, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Run `work` as a task, which ends with `stack` at the latest."""

    async def cancel() -> None:
        if task.cancel():
            await asyncio.wait([task])

    task = asyncio.create_task(work)
    stack.push_async_callback(cancel)
    return task
