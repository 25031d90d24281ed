"""Log-probabilities, or logits if the engine reports those, of sampled and prompt tokens."""

from collections.abc import Sequence

import torch

from vllm_piton.batch.request import Logprobs
from vllm_piton.batch.step import Span

# A prompt is scored this many rows at a time, which bounds the logits held.
PROMPT_LOGPROBS_CHUNK = 128


def gather_logprobs(
    values: torch.Tensor, tokens: Sequence[int], top: int, listed: torch.Tensor | None = None
) -> Logprobs:
    """Scores each row's token, then the `listed` tokens or else the `top` likeliest."""
    own = torch.tensor(tokens, device=values.device)[:, None]
    if listed is None:
        others = values.topk(top).indices
    else:
        others = listed.to(values.device).expand(len(own), -1)
    columns = torch.cat((own, others), dim=1)
    chosen = values.gather(1, columns)
    # Row by row, because counting widens every flag to 64 bits first.
    ranks = torch.stack([row.count_nonzero() for row in values >= chosen[:, :1]])
    return Logprobs(columns.int().cpu(), chosen.cpu(), ranks.cpu())


def prompt_logprobs_chunks(span: Span) -> list[range]:
    """The rows of the step whose logits score the span's prompt, a few at a time."""
    request, scoring = span.request, span.request.options.prompt_logprobs
    # A request that resumes after its first token has had its scores.
    if scoring is None or request.failure or len(request.tokens) > request.num_prompt_tokens:
        return []
    end = min(span.first_position + len(span.tokens), request.num_prompt_tokens - 1)
    to_row = span.first_index - span.first_position
    rows = range(max(span.first_position, scoring.start) + to_row, end + to_row)
    return [
        rows[start : start + PROMPT_LOGPROBS_CHUNK]
        for start in range(0, len(rows), PROMPT_LOGPROBS_CHUNK)
    ]


def record_prompt_logprobs(span: Span, rows: range, values: torch.Tensor) -> None:
    """Adds one of `scored_rows` to its request's prompt scores."""
    request, scoring = span.request, span.request.options.prompt_logprobs
    assert scoring is not None
    start = rows.start - span.first_index + span.first_position
    if scoring.num_logprobs is not None:
        following = request.tokens[start + 1 : start + 1 + len(rows)]
        request.prompt_logprobs.append(gather_logprobs(values, following, scoring.num_logprobs))
    if scoring.token_ids is not None:
        wanted = scoring.token_ids[start - scoring.start :][: len(rows)]
        found = values.gather(1, wanted.clamp(min=0).to(values.device)).cpu()
        request.prompt_token_id_logprobs.append(found.masked_fill(wanted < 0, -torch.inf))
