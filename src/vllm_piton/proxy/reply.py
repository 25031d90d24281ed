"""Writes a server's answer, or an error, to the client."""

import json
import re
from contextlib import suppress

from aiohttp import web

from vllm_piton.proxy.apis import Api
from vllm_piton.proxy.events import SEPARATOR, has_error
from vllm_piton.proxy.servers import ServerLostError
from vllm_piton.proxy.upstream import MAX_HELD_BYTES, Call, forwarded_headers

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


class Reply:
    """The response to one client's request. `was_cut` is True if it failed after its status."""

    def __init__(self, request: web.Request, api: Api) -> None:
        self._request, self._api, self.was_cut = request, api, False
        self._response: web.StreamResponse | None = None
        self._next_number, self._is_inside_event = 0, False

    async def keep_alive(self, call: Call) -> None:
        """Pass on a stream's comment. It holds no output, so the request can still be retried."""
        with suppress(ConnectionError):
            await (await self._prepared(call)).write(b": keep-alive" + SEPARATOR)

    async def error(self, status: int, message: str) -> web.StreamResponse:
        """Answer with an error, which is an event if a stream is already open."""
        if self._response is None:
            return self._api.error_response(status, message)
        self.was_cut = True
        event = self._api.error_event(status, message, self._next_number)
        with suppress(ConnectionError):
            await self._response.write_eof(SEPARATOR * self._is_inside_event + event)
        return self._response

    async def relay(self, call: Call) -> web.StreamResponse:
        """Send what `call` holds, and the rest of its answer as it arrives."""
        if call.loss:
            return await self.error(502, call.loss)
        if self._response is not None and not call.is_stream:
            return await self.error(call.response.status, _message_in(call.held))
        try:
            response = await self._prepared(call)
            while not call.is_complete:
                if ready := self._take(call):
                    await response.write(ready)
                await call.read()
            self.was_cut |= call.is_stream and has_error(bytes(call.held))
            await response.write_eof(bytes(call.held))
        except ServerLostError as error:
            if call.is_stream:
                return await self.error(502, str(error))
            # Nothing but a broken connection tells the client that a plain body is incomplete.
            self.was_cut = True
            if transport := self._request.transport:
                transport.abort()
        except ConnectionError:
            pass
        assert self._response is not None
        return self._response

    async def _prepared(self, call: Call) -> web.StreamResponse:
        if self._response is None:
            source = call.response
            headers = forwarded_headers(source.headers)
            self._response = web.StreamResponse(status=source.status, headers=headers)
            if not call.is_stream and "Content-Encoding" not in source.headers:
                self._response.content_length = source.content_length
            if (transport := self._request.transport) and not transport.is_closing():
                # A response is then over only when the kernel has all of it, so a proxy that has
                # drained can exit.
                transport.set_write_buffer_limits(0)
            await self._response.prepare(self._request)
        return self._response

    def _take(self, call: Call) -> bytes:
        """Remove what can be sent from `call`: whole events, so that an error can follow them."""
        size = len(call.held)
        if call.is_stream:
            if (last := call.held.rfind(SEPARATOR)) >= 0:
                size, self._is_inside_event = last + len(SEPARATOR), False
            elif size < MAX_HELD_BYTES:
                return b""
            else:
                self._is_inside_event = True
        ready = bytes(call.held[:size])
        del call.held[:size]
        self.was_cut |= call.is_stream and has_error(ready)
        if self._api is Api.RESPONSES and (numbers := _SEQUENCE_NUMBER.findall(ready)):
            self._next_number = int(numbers[-1]) + 1
        return ready


def _message_in(content: bytearray) -> str:
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        return str(json.loads(content)["error"]["message"])
    return "The server refused the request."
