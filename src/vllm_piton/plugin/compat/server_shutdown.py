"""Ends the API server's open requests when its engine stops, so that Ctrl-C ends the server.

vLLM kills the engine without waiting for the step in progress, and cancels the task that would tell
the requests. uvicorn then waits for their answers without a limit. This can go once
`AsyncLLM.shutdown` fails the requests itself.
"""

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError


class EndOpenRequests:
    """A middleware, because no other extension point reaches the server's engine unasked."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            _watch(scope["app"].state.engine_client)
        await self._app(scope, receive, send)


def _watch(engine: object) -> None:
    # A server that only renders prompts has no engine.
    if isinstance(engine, AsyncLLM) and engine.output_handler is not None:
        requests, error = engine.output_processor, EngineDeadError()
        engine.output_handler.add_done_callback(lambda _: requests.propagate_error(error))
