"""The tensors that the model reads, in buffers that never move."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.batch.step import Step


class GroupShape(NamedTuple):
    block_size: int
    max_blocks: int  # Of one request.


class GroupInputs(NamedTuple):
    """What attention needs to find a step's rows in one cache group."""

    slots: torch.Tensor
    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor


class ModelInputs(NamedTuple):
    token_ids: torch.Tensor
    positions: torch.Tensor
    groups: list[GroupInputs]


class InputBuffers:
    """Holds nothing from one step to the next: each `fill` writes all that its step reads."""

    def __init__(self, max_rows: int, max_requests: int, groups: Sequence[GroupShape]) -> None:
        self.groups = groups
        self._token_ids = np.zeros(max_rows, np.int64)
        self._positions = np.zeros(max_rows, np.int64)
        self._query_starts = np.zeros(max_requests + 1, np.int32)
        self._seq_lens = np.zeros(max_requests, np.int32)
        self._slots = [np.zeros(max_rows, np.int64) for _ in groups]
        self._tables = [np.zeros((max_requests, group.max_blocks), np.int32) for group in groups]

        shared = torch.from_numpy(self._query_starts), torch.from_numpy(self._seq_lens)
        self._whole = ModelInputs(
            torch.from_numpy(self._token_ids),
            torch.from_numpy(self._positions),
            [
                GroupInputs(torch.from_numpy(slots), *shared, torch.from_numpy(table))
                for slots, table in zip(self._slots, self._tables, strict=True)
            ],
        )

    def fill(self, step: Step) -> None:
        for index, span in enumerate(step.spans):
            rows = slice(span.first_row, span.first_row + len(span.tokens))
            length = span.first_position + len(span.tokens)
            positions = np.arange(span.first_position, length)
            self._token_ids[rows] = span.tokens
            self._positions[rows] = positions
            self._query_starts[index + 1] = rows.stop
            self._seq_lens[index] = length
            for (size, _), blocks, slots, table in zip(
                self.groups, span.request.blocks, self._slots, self._tables, strict=True
            ):
                table[index, : len(blocks)] = blocks
                slots[rows] = table[index, positions // size] * np.int64(size) + positions % size

    def fill_idle(self, rows: int) -> None:
        """One request of a few rows, which reads the null block and writes to none."""
        self._token_ids[:rows] = self._positions[:rows] = 0
        self._query_starts[1] = self._seq_lens[0] = rows
        for slots, table in zip(self._slots, self._tables, strict=True):
            slots[:rows], table[0] = -1, 0

    def view(self, rows: int) -> ModelInputs:
        token_ids, positions, groups = self._whole
        groups = [group._replace(slots=group.slots[:rows]) for group in groups]
        return ModelInputs(token_ids[:rows], positions[:rows], groups)

    def tensors(self) -> list[torch.Tensor]:
        token_ids, positions, groups = self._whole
        return [token_ids, positions, *(tensor for group in groups for tensor in group)]
