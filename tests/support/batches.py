"""Builds Piton's `Request` by hand, for tests that import no vLLM."""

from array import array

from vllm_piton.batch.options import SamplingOptions
from vllm_piton.batch.request import Request


def make_request(prompt, output=(), *, request_id="a", computed=None, blocks=((),), **options):
    """Return a request with these `SamplingOptions`. By default only its last token is uncomputed.

    `blocks` has the block ids of each KV cache group.
    """
    tokens = array("i", [*prompt, *output])
    return Request(
        id=request_id,
        tokens=tokens,
        num_prompt_tokens=len(prompt),
        num_computed_tokens=len(tokens) - 1 if computed is None else computed,
        block_ids=[list(group) for group in blocks],
        options=SamplingOptions(**options),
    )


def input_tensors(owner):
    """Return the tensors of what a metadata builder or `InputBuffers` names as its inputs."""
    return [getattr(x, "tensor", x) for x in owner.inputs()]
