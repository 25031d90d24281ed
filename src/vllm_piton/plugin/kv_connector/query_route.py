"""`GET /query`: the cards of a prefill server's engines, in the form that vllm-router reads."""

import asyncio
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.async_llm import AsyncLLM


class QueryMiddleware:
    """A middleware, since vLLM loads plugins with routes only if a variable names them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._cards: dict[str, dict[str, str]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._cards = await _cards_of(scope["app"].state.engine_client)
        elif self._cards and (scope.get("method"), scope["path"]) == ("GET", "/query"):
            return await JSONResponse(self._cards)(scope, receive, send)
        return await self._app(scope, receive, send)


async def _cards_of(engine: object) -> dict[str, dict[str, Any]]:
    config = engine.vllm_config.kv_transfer_config if isinstance(engine, AsyncLLM) else None
    if not isinstance(engine, AsyncLLM) or not config or not config.is_kv_producer:
        return {}
    # vLLM's `collective_rpc` gives only the first engine's answer.
    client: Any = engine.engine_core
    answers = await asyncio.gather(
        *(
            client._call_utility_async("collective_rpc", "kv_engine_token", engine=each)
            for each in client.core_engines
        )
    )
    ranks = zip(client.engine_ranks_managed, answers, strict=True)
    return {str(rank): {"engine_id": own[0], "worker_addr": {}} for rank, own in ranks if own[0]}
