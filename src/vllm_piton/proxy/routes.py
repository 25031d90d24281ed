"""vLLM's routes, and what the proxy does with each. A route that is not listed does not pass."""

import re
from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from vllm_piton.proxy.apis import Api


class Kind(Enum):
    """Where a route's requests go."""

    # To a prefill and a decode server.
    DISAGGREGATED = auto()
    # To one decode server, unchanged.
    PLAIN = auto()
    # To one decode server, without the client's `kv_transfer_params`.
    FILTERED = auto()
    # To the decode server that stores the response which the path names.
    STORED = auto()
    WEBSOCKET = auto()
    # To every server.
    ADMINISTRATIVE = auto()
    # Nowhere: an administrative route that the operator has not allowed, and an unknown route.
    FORBIDDEN = auto()
    UNKNOWN = auto()


class Route(NamedTuple):
    """A request's route. `name` has no client's text in it, so it can label a metric."""

    name: str
    kind: Kind
    api: Api = Api.OPENAI
    response_id: str = ""


OWN = "/health", "/ping", "/live", "/metrics"
_DISAGGREGATED = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
_FILTERED = (
    "/v1/chat/completions/batch",
    "/cohere/v2/chat",
    "/invocations",
    "/inference/v1/generate",
)
_PLAIN = (
    *("/v1/models", "/version", "/load", "/health_generate"),
    *("/docs", "/docs/oauth2-redirect", "/redoc", "/openapi.json"),
    *("/tokenize", "/detokenize", "/tokenizer_info", "/v1/messages/count_tokens"),
    *("/generative_scoring", "/v1/decisions", "/v1/systemone"),
    *("/pooling", "/classify", "/v1/embeddings", "/v2/embed"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/v1/audio/transcriptions", "/v1/audio/translations"),
    *(f"{path}/render" for path in (*_DISAGGREGATED, "/cohere/v2/chat")),
    *("/v1/completions/derender", "/v1/chat/completions/derender"),
    "/inference/v1/render_fingerprint",
)
_ADMINISTRATIVE = (
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/adapters"),
    *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"),
    *("/sleep", "/wake_up", "/is_sleeping", "/release_kv_cache_memory"),
    *("/pause", "/resume", "/is_paused", "/abort_requests", "/inference/v1/abort_requests"),
    *("/start_profile", "/stop_profile", "/server_info", "/collective_rpc"),
    *("/kv_event_sources", "/query", "/get_world_size"),
    *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/update_weights"),
    *("/start_weight_update", "/start_draft_weight_update", "/finish_weight_update"),
    *("/update_weight_version", "/weight_info", "/weight_checker"),
    *("/checkpoint/prepare", "/checkpoint/restore", "/checkpoint/status"),
    *("/scale_elastic_ep", "/is_scaling_elastic_ep"),
    *("/v1/fault_tolerance/apply", "/v1/fault_tolerance/status"),
)
# One segment of a path. It cannot be `..`, or hold anything else that leads to another route.
_SEGMENT = r"[\w-][\w.:-]*"
_STORED = re.compile(rf"/v1/responses/({_SEGMENT})(/cancel)?")
_ADAPTER = re.compile(rf"/adapters/{_SEGMENT}")
_STATIC = re.compile(rf"/static/{_SEGMENT}")


def find_route(method: str, path: str, allowed: Collection[str]) -> Route:
    """Return the route of a request, given the paths of `--allow-route`. `path` is decoded."""
    if path in _DISAGGREGATED:
        return Route(path, Kind.DISAGGREGATED if method == "POST" else Kind.PLAIN, _api_of(path))
    if path in _FILTERED:
        return Route(path, Kind.FILTERED if method == "POST" else Kind.PLAIN, _api_of(path))
    if path in _PLAIN:
        return Route(path, Kind.PLAIN, _api_of(path))
    if path == "/v1/realtime":
        return Route(path, Kind.WEBSOCKET)
    if stored := _STORED.fullmatch(path):
        name = "/v1/responses/{response_id}" + (stored[2] or "")
        return Route(name, Kind.STORED, Api.RESPONSES, stored[1])
    if _STATIC.fullmatch(path):
        return Route("/static", Kind.PLAIN)
    if (name := "/adapters" if _ADAPTER.fullmatch(path) else path) in _ADMINISTRATIVE:
        return Route(name, Kind.ADMINISTRATIVE if name in allowed else Kind.FORBIDDEN)
    return Route(path, Kind.PLAIN) if path in allowed else Route("other", Kind.UNKNOWN)


def _api_of(path: str) -> Api:
    apis = {"/v1/responses": Api.RESPONSES, "/v1/messages": Api.ANTHROPIC, "/cohere": Api.COHERE}
    return next((api for prefix, api in apis.items() if path.startswith(prefix)), Api.OPENAI)
