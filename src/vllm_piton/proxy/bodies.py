"""The P/D proxy's JSON bodies: a client's request, its prefill and decode versions, and errors."""

import json
import secrets
from typing import Any

Body = dict[str, Any]
_PARAMS = "kv_transfer_params"


def parse_request(content: bytes) -> Body:
    """Parse a client's request, and drop any `kv_transfer_params` in it.

    Raises ValueError, with a message for the client, unless it is a JSON object.
    """
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("The request must be a JSON object.")
    return {key: value for key, value in body.items() if key != _PARAMS}


def benefits_from_prefill(body: Body) -> bool:
    """Return whether a prefill server can save the decode server work on this request.

    Prompt logprobs come only from computing the prompt, and beam search makes its own requests.
    """
    needs_prompt_logprobs = body.get("prompt_logprobs") is not None or (
        body.get("echo") and body.get("logprobs") is not None and body.get("logprobs") is not False
    )
    return not needs_prompt_logprobs and not body.get("use_beam_search")


def split_request(body: Body, engine_token: str) -> tuple[Body, Body]:
    """Return the bodies for the prefill and the decode server, joined by a new `transfer_id`.

    `engine_token` is the `engine_id` that the prefill server gave on `/query`.
    """
    transfer = {"transfer_id": secrets.token_hex(16)}
    decode_only = "min_tokens", "max_completion_tokens", "stream_options"
    prefill = {key: value for key, value in body.items() if key not in decode_only}
    prefill |= {"max_tokens": 1, "stream": False, _PARAMS: transfer | {"do_remote_decode": True}}
    return prefill, body | {
        _PARAMS: transfer | {"do_remote_prefill": True, "remote_engine_id": engine_token}
    }


def error(status: int, message: str) -> Body:
    """Return an error body in the format of the OpenAI API."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
