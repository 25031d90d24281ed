"""Gathering logprobs, and the chunks in which prompt logprobs are computed."""

import math

import pytest
import torch

from tests.support.batches import make_request
from vllm_piton.batch.options import PromptLogprobsOptions
from vllm_piton.batch.request import Failure
from vllm_piton.batch.step import Step
from vllm_piton.devices.cpu.copies import CpuCopies
from vllm_piton.sampling.logprobs import (
    gather_logprobs,
    prompt_logprobs_chunks,
    record_prompt_logprobs,
    to_table,
)

LOGPROBS = torch.tensor([[-4.0, -1.0, -3.0, -2.0], [-5.0, -8.0, -6.0, -7.0]])


def span_of(request, num_tokens):
    """Return the request's span in a step where 10 tokens of another request come first."""
    other = make_request(range(10), request_id="other", computed=0)
    return Step([(other, 10, []), (request, num_tokens, [])]).spans[1]


def test_the_actual_token_comes_first_and_then_the_likeliest():
    token_ids, values, ranks = to_table(gather_logprobs(LOGPROBS, torch.tensor([[2], [0]]), 2))
    assert token_ids.tolist() == [[2, 1, 3], [0, 0, 2]]
    assert values.tolist() == [[-3, -1, -2], [-5, -5, -6]]
    assert ranks.tolist() == [3, 1]


def test_listed_token_ids_replace_the_likeliest():
    gathered = gather_logprobs(LOGPROBS, torch.tensor([[2, 3], [0, 3]]), 1)
    token_ids, values, _ = to_table(gathered, has_own_ids=[True, False])
    assert (token_ids.tolist(), values.tolist()) == ([[2, 3], [0, 0]], [[-3, -2], [-5, -5]])


@pytest.mark.parametrize(
    ("computed", "num_tokens", "start", "chunks"),
    [
        # The last prompt token predicts the output, so it gives no prompt logprob.
        (0, 300, 0, [range(10, 138), range(138, 266), range(266, 309)]),
        (100, 50, 0, [range(10, 60)]),
        (100, 50, 120, [range(30, 60)]),
        (100, 50, 150, []),
        (299, 1, 0, []),
    ],
)
def test_chunks_cover_the_prompt_positions_in_the_step(computed, num_tokens, start, chunks):
    options = PromptLogprobsOptions(start=start, num_logprobs=1)
    request = make_request(range(300), computed=computed, prompt_logprobs=options)
    assert prompt_logprobs_chunks(span_of(request, num_tokens)) == chunks


def test_there_are_no_chunks_if_not_asked_for_or_resumed_or_failed():
    options = PromptLogprobsOptions(num_logprobs=1)
    unasked = make_request(range(5), computed=0)
    resumed = make_request(range(5), [1], computed=0, prompt_logprobs=options)
    failed = make_request(range(5), computed=0, prompt_logprobs=options)
    failed.failure = Failure("bad")
    assert [prompt_logprobs_chunks(span_of(x, 5)) for x in (unasked, resumed, failed)] == [[]] * 3


def test_each_position_reports_the_next_prompt_token_and_its_own_token_ids():
    # The rows of `token_ids` are for positions 1, 2 and 3. This step has positions 2 and 3.
    options = PromptLogprobsOptions(1, 0, token_ids=torch.tensor([[0, 0], [1, -1], [2, 3]]))
    request = make_request([0, 0, 0, 3, 1], computed=2, prompt_logprobs=options)
    record_prompt_logprobs(span_of(request, 3), range(10, 12), LOGPROBS, CpuCopies())
    ((token_ids, values, ranks),) = request.prompt_logprobs
    assert (token_ids.tolist(), values.tolist()) == ([[3], [1]], [[-2], [-8]])
    assert ranks.tolist() == [2, 4]
    assert [x.tolist() for x in request.prompt_token_id_logprobs] == [[[-1, -math.inf], [-6, -7]]]
