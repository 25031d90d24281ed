"""The ASGI middleware that gives `/health` its answer, and refuses work that cannot be done.

It is a middleware because no other extension point reaches the server's engine by default.
"""

import logging
from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_piton.plugin.server.lifecycle import Lifecycle
from vllm_piton.plugin.server.status import Status

_UNAVAILABLE = HTTPStatus.SERVICE_UNAVAILABLE
# `/ping` is SageMaker's.
_HEALTH_ROUTES = "/health", "/health_generate", "/ping"
_READING_METHODS = "GET", "HEAD", "OPTIONS"
# The ends of the routes that help open requests to finish.
_FINISHING_ROUTES = "/cancel", "/abort_requests", "/resume", "/wake_up"


class HealthMiddleware:
    """Answers health checks and new work with 503 unless the server is ready."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._lifecycle: Lifecycle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            logging.getLogger("uvicorn.access").addFilter(_is_not_a_passed_check)
            state = scope["app"].state
            # A server that only renders prompts has no engine, and a program that embeds vLLM's
            # app has its own server and signals.
            if isinstance(state.engine_client, AsyncLLM) and hasattr(state, "server"):
                self._lifecycle = Lifecycle(state.engine_client, state.server)
                await self._lifecycle.start()
        elif self._lifecycle:
            return await self._serve(self._lifecycle, scope, receive, send)
        return await self._app(scope, receive, send)

    async def _serve(self, server: Lifecycle, scope: Scope, receive: Receive, send: Send) -> None:
        status, path = server.status, scope["path"].removeprefix(scope.get("root_path", ""))
        if path in _HEALTH_ROUTES:
            refusal = JSONResponse({"status": status.value}, _UNAVAILABLE)
            await (self._app if status is Status.READY else refusal)(scope, receive, send)
        elif scope.get("method") in _READING_METHODS or path.endswith(_FINISHING_ROUTES):
            await self._app(scope, receive, send)
        elif status is Status.READY:
            with server.serving():
                await self._app(scope, receive, send)
        else:
            await _refusal(status)(scope, receive, send)


def _refusal(status: Status) -> JSONResponse:
    """Return an error in OpenAI's format. To a WebSocket it is the refusal of the handshake."""
    error = {
        "message": f"This server is {status.value}, and has not begun the request. Send it again.",
        "type": "ServiceUnavailableError",
        "param": None,
        "code": _UNAVAILABLE.value,
    }
    body = {"status": status.value, "error": error}
    return JSONResponse(body, _UNAVAILABLE, {"Retry-After": "1"})


def _is_not_a_passed_check(record: logging.LogRecord) -> bool:
    """Filter uvicorn's access log, where a proxy's health checks would take a line a second."""
    match record.args:
        case (_, "GET", str(path), _, HTTPStatus.OK):
            return not path.endswith("?from=piton-proxy")
    return True
