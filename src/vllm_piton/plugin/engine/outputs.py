"""Assembles a step's tokens, logprobs and errors into the output that vLLM's scheduler reads."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from vllm.outputs import RequestError
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from vllm_piton.batch.request import Failure, Logprobs, Request
from vllm_piton.batch.step import Step
from vllm_piton.plugin.scheduling.step_messages import StepOutput


def step_output(
    requests: Sequence[Request],
    new_tokens: Mapping[str, list[int]],
    logprobs: Mapping[str, Logprobs],
    pooled: Mapping[str, torch.Tensor],
) -> StepOutput:
    """Return the output for a step's `requests`. The three mappings are by request id.

    A request's prompt logprobs move into the output together with its first new token.
    """
    output = StepOutput(
        req_ids=[request.id for request in requests],
        sampled_token_ids=[new_tokens.get(request.id, []) for request in requests],
        logprobs=_concat([logprobs.get(request.id) for request in requests]) if logprobs else None,
        pooler_output=[pooled.get(request.id) for request in requests] if pooled else None,
    )
    for request in requests:
        if request.failure:
            output.errors[request.id] = _request_error(request.failure)
        elif request.is_skipped:
            output.skipped.add(request.id)
        elif request.id in new_tokens:
            _move_prompt_logprobs(request, output)
        if request.has_invalid_blocks:
            output.invalid_blocks[request.id] = set(chain(*request.block_ids))
    return output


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


def add_spec_decode(output: StepOutput, step: Step) -> None:
    """Add the numbers of verified drafts, the next drafts and any extracted hidden states."""
    output.num_verified_drafts = {
        span.request.id: len(span.sample_indices[1:]) for span in step.spans
    }
    for request in (span.request for span in step.spans):
        if request.draft_state.drafts:
            output.drafts[request.id] = list(request.draft_state.drafts)
        if request.extracted_hidden_states:
            output.hidden_states[request.id] = request.extracted_hidden_states
            request.extracted_hidden_states = None


def _concat(by_request: Sequence[Logprobs | None]) -> LogprobsLists:
    """Return one padded table for the step. vLLM slices out each request's rows and columns."""
    present = [logprobs for logprobs in by_request if logprobs]
    num_columns = max(logprobs.token_ids.shape[1] for logprobs in present)

    def table(parts: Sequence[torch.Tensor]) -> np.ndarray:
        return np.concatenate(
            [np.pad(part, ((0, 0), (0, num_columns - part.shape[1]))) for part in parts]
        )

    return LogprobsLists(
        table([logprobs.token_ids for logprobs in present]),
        table([logprobs.values for logprobs in present]),
        np.concatenate([logprobs.ranks for logprobs in present]),
        [0, *accumulate(len(logprobs.ranks) if logprobs else 0 for logprobs in by_request)],
    )


def _move_prompt_logprobs(request: Request, output: StepOutput) -> None:
    if request.prompt_logprobs:
        token_ids, values, ranks = map(torch.cat, zip(*request.prompt_logprobs, strict=True))
        output.prompt_logprobs_dict[request.id] = LogprobsTensors(token_ids, values, ranks)
        request.prompt_logprobs.clear()
    if chunks := request.prompt_token_id_logprobs:
        output.prompt_token_id_logprobs_dict[request.id] = torch.cat(chunks)
        chunks.clear()
