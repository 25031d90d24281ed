"""Fails the API server's open requests when its engine stops, so that Ctrl-C ends the server.

vLLM kills the engine without waiting for the step in progress, and cancels the task that would
notify the requests. uvicorn then waits forever for their responses. This module can go once
`AsyncLLM.shutdown` fails the requests itself.
"""

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError


class EndOpenRequests:
    """An ASGI middleware that fails every open request when the engine's output task ends.

    It is a middleware because no other extension point reaches the server's engine by default.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            _fail_requests_on_exit(scope["app"].state.engine_client)
        await self._app(scope, receive, send)


def _fail_requests_on_exit(engine: object) -> None:
    # A server that only renders prompts has no engine.
    if isinstance(engine, AsyncLLM) and engine.output_handler is not None:
        processor, error = engine.output_processor, EngineDeadError()
        engine.output_handler.add_done_callback(lambda _: processor.propagate_error(error))
