"""`GET /query` on a prefill server: each DP engine's token, in the format of vllm-router."""

import asyncio
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.async_llm import AsyncLLM


class QueryMiddleware:
    """Answers `GET /query` on a KV producer, and passes every other request on.

    It is a middleware because vLLM loads route plugins only if an environment variable names them.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._engines: dict[str, dict[str, str]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._engines = await _query_engines(scope["app"].state.engine_client)
        elif self._engines and (scope.get("method"), scope["path"]) == ("GET", "/query"):
            return await JSONResponse(self._engines)(scope, receive, send)
        return await self._app(scope, receive, send)


async def _query_engines(engine: object) -> dict[str, dict[str, Any]]:
    """Return the body of `/query`, by DP rank. It is empty unless the server is a KV producer."""
    config = engine.vllm_config.kv_transfer_config if isinstance(engine, AsyncLLM) else None
    if not isinstance(engine, AsyncLLM) or not config or not config.is_kv_producer:
        return {}
    # vLLM's `collective_rpc` returns only the first DP engine's result.
    client: Any = engine.engine_core
    results = await asyncio.gather(
        *(
            client._call_utility_async("collective_rpc", "kv_engine_token", engine=core)
            for core in client.core_engines
        )
    )
    return {
        str(dp_rank): {"engine_id": tokens[0], "worker_addr": {}}
        for dp_rank, tokens in zip(client.engine_ranks_managed, results, strict=True)
        if tokens[0]
    }
