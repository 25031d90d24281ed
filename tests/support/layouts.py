"""Hand-made steps for the tests of the metadata builders. Nothing here imports vLLM."""

from array import array

import torch

from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.options import SamplingOptions
from vllm_piton.batch.request import Request
from vllm_piton.batch.step import Step
from vllm_piton.parallel.group import Group

LIMITS = BufferLimits(8, 4, torch.device("cpu"))


def request(num_prompt_tokens, computed=0, block_ids=(), generated=0, **fields):
    """Return a request with `computed` tokens in its KV cache. `block_ids` has a list per group."""
    tokens = array("i", range(num_prompt_tokens + generated))
    blocks = [list(group) for group in block_ids]
    return Request("", tokens, num_prompt_tokens, computed, blocks, SamplingOptions(), **fields)


def layout(num_padded_tokens, *scheduled):
    """Return a step without PCP. Each of `scheduled` is (request, num_tokens, *draft tokens)."""
    step = Step((req, num_tokens, drafts) for req, num_tokens, *drafts in scheduled)
    return TokenLayout(step, num_padded_tokens)


def on_pcp_rank(whole, rank, gathered_indices):
    """Return the step of the layout `whole` as one of two PCP ranks sees it."""
    return whole._replace(gathered_indices=gathered_indices, pcp_group=Group(rank, 2))
