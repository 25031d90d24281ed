"""How each of vLLM's HTTP APIs reports an error, in a response and in a stream."""

import json
from enum import Enum, auto

from aiohttp import web


class RequestError(Exception):
    """The proxy itself answers a request with an error. The message is for the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api(Enum):
    """A family of routes whose clients expect the same format of errors."""

    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()
    COHERE = auto()

    def error_response(self, status: int, message: str) -> web.Response:
        """Return an HTTP response with an error."""
        headers = {"Retry-After": "1"} if status == 503 else {}
        return web.json_response(self._error(status, message), status=status, headers=headers)

    def error_event(self, status: int, message: str, sequence_number: int) -> bytes:
        """Return the server-sent events that end a stream with an error.

        Only the Responses API numbers its events.
        """
        error = self._error(status, message)
        if self is Api.RESPONSES:
            # The specification has the flat fields, and OpenAI's client raises for the nested one.
            error |= {"type": "error", "code": "server_error", "message": message, "param": None}
            error |= {"sequence_number": sequence_number}
        elif self is Api.COHERE:
            error = {"type": "message-end", "delta": {"error": message, "finish_reason": "ERROR"}}
        if self in (Api.RESPONSES, Api.ANTHROPIC):
            return f"event: error\ndata: {json.dumps(error)}\n\n".encode()
        return f"data: {json.dumps(error)}\n\ndata: [DONE]\n\n".encode()

    def _error(self, status: int, message: str) -> dict[str, object]:
        if self is Api.COHERE:
            return {"message": message}
        if self is Api.ANTHROPIC:
            kind = "invalid_request_error" if status < 500 else "api_error"
            kind = "request_too_large" if status == 413 else kind
            return {"type": "error", "error": {"type": kind, "message": message}}
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}
