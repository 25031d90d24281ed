"""RoPE whose frequencies depend on the sequence length: dynamic NTK and LongRoPE.

Each token gets the frequencies that transformers' `generate` gives it when its request runs alone.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout, upload
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.batch.step import Span

DYNAMIC, LONGROPE = "dynamic", "longrope"
# From positions [n] and a sequence length to rows [n, width] of each cos/sin table, on the host.
CosSin = Callable[[Tensor, int], Sequence[Tensor]]


class RopeScaling(NamedTuple):
    """A RoPE type that changes its frequencies once a sequence exceeds `trained_len` tokens."""

    kind: str
    trained_len: int

    def scaled_len(self, num_prompt_tokens: int, num_tokens: int) -> int:
        """The sequence length that a request's prompt is rotated for, at least `trained_len`.

        Requests can share KV cache only if it is equal. Dynamic NTK scales to the prompt's length.
        LongRoPE has one set of long factors, for any sequence that has outgrown the short ones.
        """
        if self.kind == DYNAMIC:
            return max(self.trained_len, num_prompt_tokens)
        return self.trained_len + (num_tokens > self.trained_len)


class RopeBuilder:
    """Owns the cos/sin `tables`, and gives each token of a step its row in them.

    The first `trained_len` rows are unscaled. LongRoPE's rows with the long factors follow, for
    every position. Dynamic NTK has one row there for each token of a step, which `fill` computes.
    """

    def __init__(
        self, scaling: RopeScaling, cos_sin: CosSin, max_len: int, room: BufferLimits
    ) -> None:
        self._scaling, self._cos_sin = scaling, cos_sin
        self._indices = StagingBuffer("q", room.max_num_tokens, room.device)
        unscaled = cos_sin(torch.arange(scaling.trained_len), scaling.trained_len)
        if scaling.kind == DYNAMIC:
            scaled: Sequence[Tensor] = [
                x.new_zeros(room.max_num_tokens, x.shape[1]) for x in unscaled
            ]
        else:
            scaled = cos_sin(torch.arange(max_len), scaling.trained_len + 1)
        self.tables = [torch.cat(x).to(room.device) for x in zip(unscaled, scaled, strict=True)]

    def fill(self, deal: TokenLayout) -> None:
        trained = self._scaling.trained_len
        tokens = deal.to_local([x for span in deal.step.spans for x in self._lengths(span)], (0, 0))
        if self._scaling.kind == LONGROPE:
            upload(self._indices, [position + trained * (n > trained) for position, n in tokens])
            return
        indices: list[int] = []
        for length, run in groupby(tokens, key=lambda token: token[1]):
            positions = [position for position, _ in run]
            if length <= trained:
                indices += positions
                continue
            first = trained + len(indices)
            indices += range(first, first + len(positions))
            computed = self._cos_sin(torch.tensor(positions), length)
            for table, rows in zip(self.tables, computed, strict=True):
                table[first : first + len(positions)].copy_(rows)
        upload(self._indices, indices)

    def _lengths(self, span: Span) -> list[tuple[int, int]]:
        """Each token's position, and the sequence length that it is rotated for."""
        request = span.request
        least = self._scaling.scaled_len(request.num_prompt_tokens, len(request.tokens))
        return [(position, max(least, position + 1)) for position in span.positions]

    def indices(self, num_tokens: int) -> Tensor:
        return self._indices.tensor[:num_tokens]

    def tensors(self) -> list[Tensor]:
        return [self._indices.tensor, *(self.tables if self._scaling.kind == DYNAMIC else ())]
