"""Answers HTTP 400 instead of 500 when `/v1/load_lora_adapter` is given an unusable adapter."""

import json
from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from vllm_piton.plugin.lora.manager import find_adapter_error

# vLLM's route, and SageMaker's.
_ROUTES = "/v1/load_lora_adapter", "/adapters"


class BlameBadAdapters:
    """ASGI middleware that turns the 500 response for a refused LoRA adapter into a 400.

    It can be removed once vLLM tells a worker's `ValueError` from its other errors.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].endswith(_ROUTES):
            return await self._app(scope, receive, send)
        messages: list[Message] = []

        async def buffer_server_errors(message: Message) -> None:
            if messages or message.get("status") == HTTPStatus.INTERNAL_SERVER_ERROR:
                messages.append(message)
            else:
                await send(message)

        await self._app(scope, receive, buffer_server_errors)
        body = b"".join(message.get("body", b"") for message in messages)
        if find_adapter_error(body.decode(errors="replace")):
            reason = find_adapter_error(json.loads(body)["error"]["message"])
            error = create_error_response(reason or "")
            response = JSONResponse(error.model_dump(), HTTPStatus.BAD_REQUEST)
            return await response(scope, receive, send)
        for message in messages:
            await send(message)
        return None
