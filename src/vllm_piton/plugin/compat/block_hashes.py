"""Recomputes a request's prefix cache block hashes, which vLLM only ever appends to."""

from vllm.v1.request import Request


def recompute_block_hashes(request: Request) -> None:
    """Recompute a request's block hashes after a change to its cache salt or its LoRA adapter."""
    request.block_hashes.clear()
    request.update_block_hashes()
