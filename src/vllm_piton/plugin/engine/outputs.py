"""A step's results in the form that vLLM's scheduler reads."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from vllm.outputs import RequestError
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from vllm_piton.batch.request import Failure, Request, Scores
from vllm_piton.batch.step import Step
from vllm_piton.plugin.scheduling.step_messages import StepOutput


def step_output(
    requests: Sequence[Request],
    new_tokens: Mapping[str, list[int]],
    scores: Mapping[str, Scores],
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
        if request.is_void:
            output.void_blocks[request.id] = set(chain(*request.blocks))
    return output


def add_adapter_digests(output: StepOutput, answers: Mapping[str, str | Failure]) -> None:
    for request_id, answer in answers.items():
        if isinstance(answer, Failure):
            output.errors[request_id] = _error(answer)
        else:
            output.adapter_digests[request_id] = answer


def _error(failure: Failure) -> RequestError:
    code = "validation_error" if failure.by_client else "generation_error"
    return RequestError(code, failure.message)


def add_speculation(output: StepOutput, step: Step) -> None:
    output.checked = {span.request.id: len(span.draws[1:]) for span in step.spans}
    for request in (span.request for span in step.spans):
        if request.drafting.drafts:
            output.drafts[request.id] = list(request.drafting.drafts)
        if request.states:
            output.states[request.id], request.states = request.states, None


def _logprobs(scores: Sequence[Scores | None]) -> LogprobsLists:
    """One table for the step. vLLM cuts each request's part to the rows and columns it needs."""
    given = [each for each in scores if each]
    width = max(each.tokens.shape[1] for each in given)

    def table(parts: Sequence[torch.Tensor]) -> np.ndarray:
        return np.concatenate(
            [np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts]
        )

    return LogprobsLists(
        table([each.tokens for each in given]),
        table([each.values for each in given]),
        np.concatenate([each.ranks for each in given]),
        [0, *accumulate(len(each.ranks) if each else 0 for each in scores)],
    )


def _hand_over_prompt_scores(request: Request, output: StepOutput) -> None:
    if request.prompt_scores:
        tokens, values, ranks = map(torch.cat, zip(*request.prompt_scores, strict=True))
        output.prompt_logprobs_dict[request.id] = LogprobsTensors(tokens, values, ranks)
        request.prompt_scores.clear()
    if request.candidate_scores:
        output.prompt_token_id_logprobs_dict[request.id] = torch.cat(request.candidate_scores)
        request.candidate_scores.clear()
