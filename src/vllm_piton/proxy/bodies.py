"""What each side is asked, of a client's request."""

import json
import secrets
from typing import Any

Body = dict[str, Any]
_PARAMS = "kv_transfer_params"


def parse_request(content: bytes) -> Body:
    """Raises ValueError, with a message for the client."""
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("The request must be a JSON object.")
    return {key: value for key, value in body.items() if key != _PARAMS}


def gains_from_prefill(body: Body) -> bool:
    """A prompt's scores come only from computing it, and a beam search makes its own requests."""
    scores_prompt = body.get("prompt_logprobs") is not None or (
        body.get("echo") and body.get("logprobs") is not None and body.get("logprobs") is not False
    )
    return not scores_prompt and not body.get("use_beam_search")


def split_request(body: Body, card: str) -> tuple[Body, Body]:
    """For the prefill server, and for the decode server."""
    transfer = {"transfer_id": secrets.token_hex(16)}
    limits = "min_tokens", "max_completion_tokens", "stream_options"
    prefill = {key: value for key, value in body.items() if key not in limits}
    prefill |= {"max_tokens": 1, "stream": False, _PARAMS: transfer | {"do_remote_decode": True}}
    return prefill, body | {
        _PARAMS: transfer | {"do_remote_prefill": True, "remote_engine_id": card}
    }


def error(status: int, message: str) -> Body:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
