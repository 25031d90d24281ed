"""Assembles a step's tokens, logprobs and errors into the output that vLLM's scheduler reads."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

import torch
from vllm.outputs import RequestError
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from vllm_piton.batch.request import Failure, Logprobs, Request
from vllm_piton.batch.step import Step
from vllm_piton.plugin.scheduling.step_messages import StepOutput
from vllm_piton.sampling.sampler import SamplerOutput
from vllm_piton.spec_decode.self_draft import SelfDrafter


def step_output(
    requests: Sequence[Request], step: Step, pooled: Mapping[str, torch.Tensor]
) -> StepOutput:
    """Return the output for a step's `requests`, still without what is sampled.

    `pooled` is by request id. A request's prompt logprobs move into the output of the step that
    samples its first token.
    """
    output = StepOutput(
        req_ids=[request.id for request in requests],
        sampled_token_ids=[],
        pooler_output=[pooled.get(request.id) for request in requests] if pooled else None,
    )
    for request in requests:
        if request.failure:
            output.errors[request.id] = _request_error(request.failure)
        elif request.is_skipped:
            output.skipped.add(request.id)
        if request.has_invalid_blocks:
            output.invalid_blocks[request.id] = set(chain(*request.block_ids))
    for span in step.spans if requests else ():
        if span.sample_indices and span.request.options.prompt_logprobs:
            _move_prompt_logprobs(span.request, output)
    return output


def add_sampled(
    output: StepOutput, step: Step, sampled: SamplerOutput, new_tokens: Mapping[str, list[int]]
) -> None:
    """Add each request's `new_tokens`, and the logprobs and failures of the step's sampler.

    This reads nothing that a later step changes.
    """
    for request_id, failure in sampled.failures.items():
        output.errors.setdefault(request_id, _request_error(failure))
    for request_id in output.errors:
        output.prompt_logprobs_dict.pop(request_id, None)
        output.prompt_token_id_logprobs_dict.pop(request_id, None)
    output.sampled_token_ids = [
        [] if request_id in output.errors else new_tokens.get(request_id, [])
        for request_id in output.req_ids
    ]
    if sampled.logprobs:
        output.logprobs = _in_order_of(output.req_ids, step, sampled.logprobs)


def add_adapter_digests(output: StepOutput, digests: Mapping[str, str | Failure]) -> None:
    """Add each request's LoRA adapter digest to `output`, or the error if the adapter is bad."""
    for request_id, digest in digests.items():
        if isinstance(digest, Failure):
            output.errors[request_id] = _request_error(digest)
        else:
            output.adapter_digests[request_id] = digest


def _request_error(failure: Failure) -> RequestError:
    code = "validation_error" if failure.is_client_error else "generation_error"
    return RequestError(code, failure.message)


def _add_verified_drafts(output: StepOutput, step: Step) -> None:
    output.num_verified_drafts = {
        span.request.id: len(span.sample_indices[1:]) for span in step.spans
    }


def add_self_drafting(output: StepOutput, step: Step, drafter: SelfDrafter) -> None:
    """Add the numbers of verified drafts, and the draft slots that later steps should have."""
    output.num_draft_slots = drafter.num_slots(max(len(step.spans), 1))
    _add_verified_drafts(output, step)


def add_spec_decode(output: StepOutput, step: Step) -> None:
    """Add the numbers of verified drafts, the next drafts and any extracted hidden states."""
    _add_verified_drafts(output, step)
    for request in (span.request for span in step.spans):
        if request.draft_state.drafts:
            output.drafts[request.id] = list(request.draft_state.drafts)
        if request.extracted_hidden_states:
            output.hidden_states[request.id] = request.extracted_hidden_states
            request.extracted_hidden_states = None


def _in_order_of(request_ids: Sequence[str], step: Step, logprobs: Logprobs) -> LogprobsLists:
    """Reorder the sampler's table by request. vLLM slices out each request's rows and columns."""
    rows_of, stop = {}, 0
    for span in step.spans:
        if span.request.options.num_logprobs is not None:
            start, stop = stop, stop + len(span.sample_indices)
            rows_of[span.request.id] = range(start, stop)
    by_request = [rows_of.get(request_id, ()) for request_id in request_ids]
    rows = list(chain(*by_request))
    token_ids, values, ranks = (part.numpy()[rows] for part in logprobs)
    return LogprobsLists(token_ids, values, ranks, [0, *accumulate(map(len, by_request))])


def _move_prompt_logprobs(request: Request, output: StepOutput) -> None:
    if request.prompt_logprobs:
        token_ids, values, ranks = map(torch.cat, zip(*request.prompt_logprobs, strict=True))
        output.prompt_logprobs_dict[request.id] = LogprobsTensors(token_ids, values, ranks)
        request.prompt_logprobs.clear()
    if chunks := request.prompt_token_id_logprobs:
        output.prompt_token_id_logprobs_dict[request.id] = torch.cat(chunks)
        chunks.clear()
