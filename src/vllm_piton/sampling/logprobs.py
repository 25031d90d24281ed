"""Gathers the logprobs of sampled tokens and of prompt tokens.

Where `--logprobs-mode` asks for logits, the "logprobs" here are logits.
"""

from collections.abc import Sequence

import torch

from vllm_piton.batch.request import Logprobs
from vllm_piton.batch.step import Span

# Prompt logprobs are computed for this many tokens at a time, which bounds the memory for logits.
PROMPT_LOGPROBS_CHUNK = 128


def gather_logprobs(
    logprobs: torch.Tensor,
    tokens: Sequence[int],
    num_logprobs: int,
    token_ids: torch.Tensor | None = None,
) -> Logprobs:
    """Gather the entries to report from `logprobs` [len(tokens), vocab_size], onto the host.

    Row i reports `tokens[i]`, and then `token_ids` if given, or else the `num_logprobs` likeliest.
    """
    actual = torch.tensor(tokens, device=logprobs.device)[:, None]
    if token_ids is None:
        others = logprobs.topk(num_logprobs).indices
    else:
        others = token_ids.to(logprobs.device).expand(len(actual), -1)
    columns = torch.cat((actual, others), dim=1)
    values = logprobs.gather(1, columns)
    # Row by row, because counting widens every flag to 64 bits first.
    ranks = torch.stack([row.count_nonzero() for row in logprobs >= values[:, :1]])
    return Logprobs(columns.int().cpu(), values.cpu(), ranks.cpu())


def prompt_logprobs_chunks(span: Span) -> list[range]:
    """Return the step's token indices whose logits give the span's prompt logprobs, in chunks."""
    request, options = span.request, span.request.options.prompt_logprobs
    # A request that resumes after its first output token has already had its prompt logprobs.
    if options is None or request.failure or len(request.tokens) > request.num_prompt_tokens:
        return []
    end = min(span.first_position + len(span.tokens), request.num_prompt_tokens - 1)
    to_index = span.first_index - span.first_position
    indices = range(max(span.first_position, options.start) + to_index, end + to_index)
    return [
        indices[start : start + PROMPT_LOGPROBS_CHUNK]
        for start in range(0, len(indices), PROMPT_LOGPROBS_CHUNK)
    ]


def record_prompt_logprobs(span: Span, chunk: range, logprobs: torch.Tensor) -> None:
    """Add one chunk's prompt logprobs to the span's request.

    `chunk` is from `prompt_logprobs_chunks`, and `logprobs` is [len(chunk), vocab_size].
    """
    request, options = span.request, span.request.options.prompt_logprobs
    assert options is not None
    start = chunk.start - span.first_index + span.first_position
    if options.num_logprobs is not None:
        next_tokens = request.tokens[start + 1 : start + 1 + len(chunk)]
        request.prompt_logprobs.append(gather_logprobs(logprobs, next_tokens, options.num_logprobs))
    if options.token_ids is not None:
        token_ids = options.token_ids[start - options.start :][: len(chunk)]
        values = logprobs.gather(1, token_ids.clamp(min=0).to(logprobs.device)).cpu()
        request.prompt_token_id_logprobs.append(values.masked_fill(token_ids < 0, -torch.inf))
