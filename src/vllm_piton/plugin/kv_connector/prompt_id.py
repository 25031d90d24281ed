"""Names a request's prompt, in the same way on every server.

A name follows from the tokens, so a client can ask only for a cache that it could have computed.
"""

from typing import Any

from vllm.v1.request import Request

from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.sender import PromptInfo


def transfer_params(request: Request) -> dict[str, Any]:
    """They come from a client, and may be anything."""
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def transfer_param_str(request: Request, name: str) -> str:
    return value if isinstance(value := transfer_params(request).get(name), str) else ""


def _context_of(request: Request) -> bytes:
    """What its cache depends on besides its tokens."""
    asked = request.lora_request
    adapter = asked and (asked.lora_name, asked.lora_path)
    images = [(each.identifier, each.mm_position.offset) for each in request.mm_features or ()]
    return ascii((request.cache_salt, adapter, images)).encode()


def without_last_token(hash_block_size: int, lookahead: int, request: Request) -> None:
    """A state cannot go back a token, so the prefill server stops where decode begins."""
    assert request.prompt_token_ids
    request.prompt_token_ids = request.prompt_token_ids[:-1]
    del request._all_token_ids[-1]
    request.num_prompt_tokens -= 1
    request.max_tokens = 1
    request.truncate_block_hashes(hash_block_size, lookahead)


def prompt_of(request: Request, secret: Secret, segment: int) -> PromptInfo | None:
    if not (tokens := (request.prompt_token_ids or [])[:-1]):
        return None
    digests = secret.prefix_hashes(tokens, segment, _context_of(request))
    key = secret.derive_key(digests[-1], ascii(transfer_param_str(request, "transfer_id")).encode())
    return PromptInfo(key, len(tokens), digests)
