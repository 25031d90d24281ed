"""Gathers the logprobs of sampled tokens and of prompt tokens.

Where `--logprobs-mode` asks for logits, the "logprobs" here are logits.
"""

from collections.abc import Sequence

import torch

from vllm_piton.batch.request import Logprobs
from vllm_piton.batch.step import Span
from vllm_piton.devices.interface.copies import DeviceCopies

# Prompt logprobs are computed for this many tokens at a time, which bounds the memory for logits.
PROMPT_LOGPROBS_CHUNK = 128


def gather_logprobs(
    logprobs: torch.Tensor, token_ids: torch.Tensor, num_likeliest: int
) -> list[torch.Tensor]:
    """Gather the entries to report from `logprobs` [n, vocab_size], without leaving the device.

    `token_ids` [n, 1 + m] has each row's actual token, and then any others to report. The result is
    what `to_table` takes, once it is on the host.
    """
    values = logprobs.gather(1, token_ids)
    # Some NPUs would sum integers on their AICPU.
    ranks = (logprobs >= values[:, :1]).sum(-1, dtype=torch.float32).int()
    return [token_ids, values, ranks, *(logprobs.topk(num_likeliest) if num_likeliest else ())]


def to_table(gathered: Sequence[torch.Tensor], has_own_ids: Sequence[bool] = ()) -> Logprobs:
    """Lay out the result of `gather_logprobs`: the actual token, and then the likeliest.

    A row that `has_own_ids` reports the rest of its `token_ids` instead of the likeliest.
    """
    token_ids, values, ranks, *likeliest = gathered
    width = max(token_ids.shape[1], 1 + likeliest[0].shape[1] if likeliest else 1)
    table = Logprobs(
        torch.zeros(len(ranks), width, dtype=torch.int32),
        torch.zeros(len(ranks), width),
        ranks.long(),
    )
    rows = [row for row, has_own in enumerate(has_own_ids) if has_own]
    for columns, own, top in zip(
        (table.values, table.token_ids), (values, token_ids), likeliest or (None, None), strict=True
    ):
        columns[:, 0] = own[:, 0]
        if top is not None:
            columns[:, 1 : 1 + top.shape[1]] = top
        if rows:
            columns[rows, : own.shape[1]] = own[rows].to(columns.dtype)
    return table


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


def record_prompt_logprobs(
    span: Span, chunk: range, logprobs: torch.Tensor, copies: DeviceCopies
) -> None:
    """Add one chunk's prompt logprobs to the span's request.

    `chunk` is from `prompt_logprobs_chunks`, and `logprobs` is [len(chunk), vocab_size].
    """
    request, options = span.request, span.request.options.prompt_logprobs
    assert options is not None
    start = chunk.start - span.first_index + span.first_position
    if options.num_logprobs is not None:
        next_tokens = request.tokens[start + 1 : start + 1 + len(chunk)]
        (actual,) = copies.upload(torch.tensor(next_tokens)[:, None])
        gathered = copies.download(*gather_logprobs(logprobs, actual, options.num_logprobs))
        request.prompt_logprobs.append(to_table(gathered()))
    if options.token_ids is not None:
        token_ids = options.token_ids[start - options.start :][: len(chunk)]
        (values,) = copies.download(logprobs.gather(1, *copies.upload(token_ids.clamp(min=0))))()
        request.prompt_token_id_logprobs.append(values.masked_fill(token_ids < 0, -torch.inf))
