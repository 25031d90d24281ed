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

    def __init__(
        self, max_rows: int, max_requests: int, groups: Sequence[GroupShape], device: torch.device
    ) -> None:
        self.groups = groups
        self._token_ids = Column("q", max_rows, device)
        self._positions = Column("q", max_rows, device)
        # Attention takes these two on the host.
        self._query_starts = Column("i", max_requests + 1)
        self._seq_lens = Column("i", max_requests)
        self._slots = [Column("q", max_rows, device) for _ in groups]
        self._tables = [Column("i", max_requests * group.max_blocks, device) for group in groups]

    def fill(self, step: Step, rows: int) -> None:
        """Each row beyond the step's is a request that reads the null block and writes to none."""
        spans, padding = step.spans, rows - step.rows
        positions = [range(s.first_position, s.first_position + len(s.tokens)) for s in spans]
        self._token_ids.write(chain(*(span.tokens for span in spans), [0] * padding))
        self._positions.write(chain(*positions, [0] * padding))
        self._query_starts.write([*(s.first_row for s in spans), *range(step.rows, rows + 1)])
        self._seq_lens.write([own.stop for own in positions] + [1] * padding)
        for group, (size, max_blocks) in enumerate(self.groups):
            slots: list[int] = []
            for index, (span, own) in enumerate(zip(spans, positions, strict=True)):
                blocks = span.request.blocks[group]
                self._tables[group].write(blocks, at=index * max_blocks)
                slots += (blocks[position // size] * size + position % size for position in own)
            for index in range(len(spans), len(spans) + padding):
                self._tables[group].write([0], at=index * max_blocks)
            self._slots[group].write(slots + [-1] * padding)
        self._send(rows, len(spans) + padding)

    def fill_idle(self, rows: int) -> None:
        """One request of a few rows, which reads the null block and writes to none."""
        self._token_ids.write([0] * rows)
        self._positions.write([0] * rows)
        self._query_starts.write([0, rows])
        self._seq_lens.write([rows])
        for group, slots, table in zip(self.groups, self._slots, self._tables, strict=True):
            slots.write([-1] * rows)
            table.write([0] * group.max_blocks)
        self._send(rows, 1)

    def _send(self, rows: int, requests: int) -> None:
        for column in (self._token_ids, self._positions, *self._slots):
            column.send(rows)
        for group, table in zip(self.groups, self._tables, strict=True):
            table.send(requests * group.max_blocks)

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
