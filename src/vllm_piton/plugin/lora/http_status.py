"""Answers 400 where the route that loads an adapter would blame the server for a refused one."""

import json
from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from vllm_piton.plugin.lora.manager import refusal_in

# vLLM's route, and SageMaker's.
_ROUTES = "/v1/load_lora_adapter", "/adapters"


class BlameBadAdapters:
    """A middleware. It can go once vLLM tells a worker's `ValueError` from its other errors."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].endswith(_ROUTES):
            return await self._app(scope, receive, send)
        messages: list[Message] = []

        async def hold(message: Message) -> None:
            if messages or message.get("status") == HTTPStatus.INTERNAL_SERVER_ERROR:
                messages.append(message)
            else:
                await send(message)

        await self._app(scope, receive, hold)
        body = b"".join(message.get("body", b"") for message in messages)
        if refusal_in(body.decode(errors="replace")):
            error = create_error_response(refusal_in(json.loads(body)["error"]["message"]) or "")
            response = JSONResponse(error.model_dump(), HTTPStatus.BAD_REQUEST)
            return await response(scope, receive, send)
        for message in messages:
            await send(message)
        return None
