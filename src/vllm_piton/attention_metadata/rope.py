"""Cos/sin tables for RoPE whose frequencies depend on the sequence length: dynamic NTK, LongRoPE.

Each token gets the frequencies that transformers' `generate` gives it when its request runs alone.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.batch.step import Span

DYNAMIC, LONGROPE = "dynamic", "longrope"
# Maps positions [n] and a sequence length to the rows [n, rotary_dim] of each cos/sin table.
# It runs on the host.
CosSin = Callable[[Tensor, int], Sequence[Tensor]]


class RopeScaling(NamedTuple):
    """A RoPE type that changes its frequencies once a sequence exceeds `trained_len` tokens."""

    kind: str
    trained_len: int

    def scaled_len(self, num_prompt_tokens: int, num_tokens: int) -> int:
        """Return the sequence length, at least `trained_len`, that sets a prompt's frequencies.

        Two requests can share KV cache blocks only if this length is equal. Dynamic NTK scales to
        the prompt's length. LongRoPE has one set of long factors for all longer sequences.
        """
        if self.kind == DYNAMIC:
            return max(self.trained_len, num_prompt_tokens)
        return self.trained_len + (num_tokens > self.trained_len)


class RopeBuilder:
    """Owns the cos/sin `tables` of a scaled RoPE layer, and gives each token its row in them.

    The first `trained_len` rows are unscaled. For LongRoPE, a row with the long factors follows for
    every position. For dynamic NTK, a row follows for each token of a step, which `fill` computes.
    """

    def __init__(
        self, scaling: RopeScaling, cos_sin: CosSin, max_len: int, limits: BufferLimits
    ) -> None:
        self._scaling, self._cos_sin = scaling, cos_sin
        self._indices = StagingBuffer("q", limits.max_num_tokens, limits.device)
        unscaled = cos_sin(torch.arange(scaling.trained_len), scaling.trained_len)
        if scaling.kind == DYNAMIC:
            scaled: Sequence[Tensor] = [
                table.new_zeros(limits.max_num_tokens, table.shape[1]) for table in unscaled
            ]
        else:
            scaled = cos_sin(torch.arange(max_len), scaling.trained_len + 1)
        self.tables = [torch.cat(x).to(limits.device) for x in zip(unscaled, scaled, strict=True)]

    def fill(self, layout: TokenLayout) -> None:
        """Write each token's row index, and compute the rows that dynamic NTK needs this step."""
        trained_len = self._scaling.trained_len
        tokens = layout.to_local(
            [token for span in layout.step.spans for token in self._lengths(span)], (0, 0)
        )
        if self._scaling.kind == LONGROPE:
            self._indices.write(
                [position + trained_len * (length > trained_len) for position, length in tokens],
            )
            return
        indices: list[int] = []
        runs: list[Sequence[Tensor]] = []
        row = trained_len
        for length, run in groupby(tokens, key=lambda token: token[1]):
            positions = [position for position, _ in run]
            if length <= trained_len:
                indices += positions
                continue
            indices += range(row, row + len(positions))
            row += len(positions)
            runs.append(self._cos_sin(torch.tensor(positions), length))
        for table, parts in zip(self.tables, zip(*runs, strict=True), strict=False):
            scaled = table[trained_len:row]
            staged = torch.empty(scaled.shape, dtype=table.dtype, pin_memory=not table.is_cpu)
            scaled.copy_(staged.copy_(torch.cat(parts)), non_blocking=True)
        self._indices.write(indices)

    def _lengths(self, span: Span) -> list[tuple[int, int]]:
        """Return each token's position, and the sequence length that sets its frequencies."""
        request = span.request
        min_len = self._scaling.scaled_len(request.num_prompt_tokens, len(request.tokens))
        return [(position, max(min_len, position + 1)) for position in span.positions]

    def indices(self, num_tokens: int) -> Tensor:
        """Return a view [num_tokens] of each token's row index into `tables`."""
        return self._indices.tensor[:num_tokens]

    def inputs(self) -> list[StepInput]:
        """Return the tensors that `fill` writes. LongRoPE's tables are constant."""
        return [self._indices, *(self.tables if self._scaling.kind == DYNAMIC else ())]
