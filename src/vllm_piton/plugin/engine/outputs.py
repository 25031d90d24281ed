"""A step's results in the form that vLLM's scheduler reads."""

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
    scores: Mapping[str, Logprobs],
    pooled: Mapping[str, torch.Tensor],
) -> StepOutput:
    output = StepOutput(
        req_ids=[request.id for request in requests],
        sampled_token_ids=[new_tokens.get(request.id, []) for request in requests],
        logprobs=_logprobs([scores.get(request.id) for request in requests]) if scores else None,
        pooler_output=[pooled.get(request.id) for request in requests] if pooled else None,
    )
    for request in requests:
        if request.failure:
            output.errors[request.id] = _error(request.failure)
        elif request.is_skipped:
            output.skipped.add(request.id)
        elif request.id in new_tokens:
            _hand_over_prompt_scores(request, output)
        if request.has_invalid_blocks:
            output.invalid_blocks[request.id] = set(chain(*request.block_ids))
    return output


def add_adapter_digests(output: StepOutput, answers: Mapping[str, str | Failure]) -> None:
    for request_id, answer in answers.items():
        if isinstance(answer, Failure):
            output.errors[request_id] = _error(answer)
        else:
            output.adapter_digests[request_id] = answer


def _error(failure: Failure) -> RequestError:
    code = "validation_error" if failure.is_client_error else "generation_error"
    return RequestError(code, failure.message)


def add_spec_decode(output: StepOutput, step: Step) -> None:
    output.num_verified_drafts = {
        span.request.id: len(span.sample_indices[1:]) for span in step.spans
    }
    for request in (span.request for span in step.spans):
        if request.draft_state.drafts:
            output.drafts[request.id] = list(request.draft_state.drafts)
        if request.extracted_hidden_states:
            output.hidden_states[request.id], request.extracted_hidden_states = (
                request.extracted_hidden_states,
                None,
            )


def _logprobs(scores: Sequence[Logprobs | None]) -> LogprobsLists:
    """One table for the step. vLLM cuts each request's part to the rows and columns it needs."""
    given = [each for each in scores if each]
    width = max(each.token_ids.shape[1] for each in given)

    def table(parts: Sequence[torch.Tensor]) -> np.ndarray:
        return np.concatenate(
            [np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts]
        )

    return LogprobsLists(
        table([each.token_ids for each in given]),
        table([each.values for each in given]),
        np.concatenate([each.ranks for each in given]),
        [0, *accumulate(len(each.ranks) if each else 0 for each in scores)],
    )


def _hand_over_prompt_scores(request: Request, output: StepOutput) -> None:
    if request.prompt_logprobs:
        tokens, values, ranks = map(torch.cat, zip(*request.prompt_logprobs, strict=True))
        output.prompt_logprobs_dict[request.id] = LogprobsTensors(tokens, values, ranks)
        request.prompt_logprobs.clear()
    if request.prompt_token_id_logprobs:
        output.prompt_token_id_logprobs_dict[request.id] = torch.cat(
            request.prompt_token_id_logprobs
        )
        request.prompt_token_id_logprobs.clear()
