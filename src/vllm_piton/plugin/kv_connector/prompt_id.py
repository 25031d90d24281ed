"""Reads a request's `kv_transfer_params`, and derives the id under which its KV cache is sent.

The prompt id is the same on every server. It is a keyed hash of the tokens and of any prompt
embeddings, so a client can ask only for a KV cache that it could have computed itself.
"""

from typing import Any

from blake3 import blake3
from vllm.v1.request import Request
from vllm.v1.utils import tensor_data

from vllm_piton.kv_transfer.auth import Secret, TokenChain
from vllm_piton.kv_transfer.sender import PromptInfo


def transfer_params(request: Request) -> dict[str, Any]:
    """Return a request's `kv_transfer_params`, or {}. The values are a client's, and unchecked."""
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def transfer_param_str(request: Request, name: str) -> str:
    """Return one value of a request's `kv_transfer_params`, or "" if it is not a string."""
    return value if isinstance(value := transfer_params(request).get(name), str) else ""


def _hash_salt(request: Request) -> bytes:
    """Encode all that a request's KV cache depends on besides its token ids and images."""
    lora = request.lora_request
    adapter = lora and (lora.lora_name, lora.lora_path)
    salt = ascii((request.cache_salt, adapter)).encode()
    if (embeds := request.prompt_embeds) is None:
        return salt
    # The scheduler has given them the model's width and dtype, or has refused the request.
    digest = blake3(tensor_data(embeds)).hexdigest()
    return salt + ascii((digest, embeds.dtype, request.prompt_is_token_ids)).encode()


def drop_last_prompt_token(hash_block_size: int, lookahead: int, request: Request) -> None:
    """Shorten a producer's request in place, so that its prefill stops where decode begins.

    The consumer computes the last prompt token itself, and an SSM state cannot go back a token.
    """
    if request.prompt_token_ids is not None:
        request.prompt_token_ids = request.prompt_token_ids[:-1]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:-1]
    if request.prompt_is_token_ids is not None:
        request.prompt_is_token_ids = request.prompt_is_token_ids[:-1]
    del request._all_token_ids[-1]
    request.num_prompt_tokens -= 1
    request.max_tokens = 1
    request.truncate_block_hashes(hash_block_size, lookahead)


def token_chain_of(
    request: Request, num_tokens: int, secret: Secret, segment_size: int
) -> TokenChain:
    """Hash a request's first `num_tokens`, with all else that their KV cache depends on."""
    marks = [(mm.mm_position.offset, mm.identifier) for mm in request.mm_features or ()]
    token_ids = request.all_token_ids[:num_tokens]
    return secret.token_chain(token_ids, segment_size, _hash_salt(request), marks)


def prompt_info_of(request: Request, secret: Secret, segment_size: int) -> PromptInfo | None:
    """Hash a request's prompt, less its last token. Returns None if that leaves nothing."""
    if (num_tokens := request.num_prompt_tokens - 1) < 1:
        return None
    hashes = token_chain_of(request, num_tokens, secret, segment_size).hashes
    transfer_id = ascii(transfer_param_str(request, "transfer_id")).encode()
    return PromptInfo(secret.derive_key(hashes[-1], transfer_id), num_tokens, hashes)
