"""The tensors that the model reads, in buffers that never move."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch

from vllm_piton.batch.column import Column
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
        self._token_ids, self._positions = Column("q", max_rows), Column("q", max_rows)
        self._query_starts, self._seq_lens = (
            Column("i", max_requests + 1),
            Column("i", max_requests),
        )
        self._slots = [Column("q", max_rows) for _ in groups]
        self._tables = [Column("i", max_requests * group.max_blocks) for group in groups]

    def fill(self, step: Step) -> None:
        spans = step.spans
        positions = [range(s.first_position, s.first_position + len(s.tokens)) for s in spans]
        self._token_ids.write(chain.from_iterable(span.tokens for span in spans))
        self._positions.write(chain.from_iterable(positions))
        self._query_starts.write([*(span.first_row for span in spans), step.rows])
        self._seq_lens.write(own.stop for own in positions)
        for group, (size, max_blocks) in enumerate(self.groups):
            slots: list[int] = []
            for index, (span, own) in enumerate(zip(spans, positions, strict=True)):
                blocks = span.request.blocks[group]
                self._tables[group].write(blocks, at=index * max_blocks)
                slots += (blocks[position // size] * size + position % size for position in own)
            self._slots[group].write(slots)

    def fill_idle(self, rows: int) -> None:
        """One request of a few rows, which reads the null block and writes to none."""
        self._token_ids.write([0] * rows)
        self._positions.write([0] * rows)
        self._query_starts.write([0, rows])
        self._seq_lens.write([rows])
        for group, slots, table in zip(self.groups, self._slots, self._tables, strict=True):
            slots.write([-1] * rows)
            table.write([0] * group.max_blocks)

    def view(self, rows: int) -> ModelInputs:
        shared = self._query_starts.tensor, self._seq_lens.tensor
        groups = [
            GroupInputs(slots.tensor[:rows], *shared, table.tensor.view(-1, group.max_blocks))
            for group, slots, table in zip(self.groups, self._slots, self._tables, strict=True)
        ]
        return ModelInputs(self._token_ids.tensor[:rows], self._positions.tensor[:rows], groups)

    def tensors(self) -> list[torch.Tensor]:
        columns = self._token_ids, self._positions, self._query_starts, self._seq_lens
        return [column.tensor for column in (*columns, *self._slots, *self._tables)]
