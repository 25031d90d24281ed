"""Finds the embeddings that requests give for a step's tokens, for `--enable-prompt-embeds`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.request import PROMPT_EMBEDS
from vllm_piton.batch.step import Span


class EmbeddingChunk(NamedTuple):
    """The part of an image, or of a request's prompt embeddings, that lies within a step."""

    modality: str
    # Into the step's tokens, in step order.
    token_indices: list[int]
    embeds: Tensor  # [len(token_indices), width]


def prompt_chunks(span: Span) -> Iterator[EmbeddingChunk]:
    """Yield the span's part of its request's `prompt_embeds`, if it has one.

    A failed request has one too, since its blocks stay in the prefix cache.
    """
    if not span.request.prompt_embeds:
        return
    first_position, rows, is_token = span.request.prompt_embeds
    stop = min(span.positions.stop, first_position + len(rows))
    positions = [x for x in range(span.first_position, stop) if not (is_token and is_token[x])]
    if positions:
        indices = [span.first_index + x - span.first_position for x in positions]
        embeds = torch.embedding(rows, torch.tensor(positions) - first_position)
        yield EmbeddingChunk(PROMPT_EMBEDS, indices, embeds)


def local_rows(layout: TokenLayout, chunks: Sequence[EmbeddingChunk]) -> tuple[int, Tensor, Tensor]:
    """Lay out prompt embeddings for this rank's tokens, from the first embedded one to the last.

    Returns that first token's local index, the embeddings [n, hidden_size] with zeros for the other
    tokens, and a mask [n, 1] that is 1 for those others. Both are on the host, and n may be 0.
    """
    embeds = torch.cat([chunk.embeds for chunk in chunks])
    row_of = [-1] * layout.step.num_tokens
    for row, index in enumerate(x for chunk in chunks for x in chunk.token_indices):
        row_of[index] = row
    rows = torch.tensor(layout.to_local(row_of, -1))
    embedded = (rows >= 0).nonzero()[:, 0].tolist()
    first, stop = (embedded[0], embedded[-1] + 1) if embedded else (0, 0)
    is_other = rows[first:stop, None] < 0
    local = torch.embedding(embeds, rows[first:stop].clamp(min=0)).masked_fill_(is_other, 0)
    return first, local, is_other.to(local.dtype)
