"""Log-probabilities, or logits if the engine reports those, of sampled and prompt tokens."""

from collections.abc import Callable, Sequence

import torch

from vllm_piton.batch.request import Scores
from vllm_piton.batch.step import Span

# A prompt is scored this many rows at a time, which bounds the logits held.
PROMPT_ROWS = 128


def score(
    values: torch.Tensor, tokens: Sequence[int], top: int, listed: Sequence[int] = ()
) -> Scores:
    """Scores each row's token, then the `listed` tokens or else the `top` likeliest."""
    own = torch.tensor(tokens, device=values.device)[:, None]
    others = own.new_tensor(listed).expand(len(own), -1) if listed else values.topk(top).indices
    columns = torch.cat((own, others), dim=1)
    chosen = values.gather(1, columns)
    # Row by row, because counting widens every flag to 64 bits first.
    ranks = torch.stack([row.count_nonzero() for row in values >= chosen[:, :1]])
    return Scores(columns.int().cpu(), chosen.cpu(), ranks.cpu())


def score_prompt(span: Span, values_of: Callable[[range], torch.Tensor]) -> None:
    """Adds a span's rows to its request's prompt scores. `values_of` takes rows of the step."""
    request, scoring = span.request, span.request.options.prompt_scoring
    # A request that resumes after its first token has had its scores.
    if scoring is None or request.failure or len(request.tokens) > request.prompt_length:
        return
    end = min(span.first_position + len(span.tokens), request.prompt_length - 1)
    to_row = span.first_row - span.first_position
    for start in range(max(span.first_position, scoring.first_row), end, PROMPT_ROWS):
        stop = min(start + PROMPT_ROWS, end)
        values = values_of(range(start + to_row, stop + to_row))
        if scoring.top is not None:
            following = request.tokens[start + 1 : stop + 1]
            request.prompt_scores.append(score(values, following, scoring.top))
        if scoring.candidates is not None:
            wanted = scoring.candidates[start - scoring.first_row : stop - scoring.first_row]
            found = values.gather(1, wanted.clamp(min=0).to(values.device)).cpu()
            request.candidate_scores.append(found.masked_fill(wanted < 0, -torch.inf))
