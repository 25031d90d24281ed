"""The tensors that the model reads, in buffers that never move."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch

from vllm_piton.batch.column import Column
from vllm_piton.batch.step import Step


class GroupShape(NamedTuple):
    block_size: int
    max_blocks: int  # Of one request.
    # How many of these make one of the scheduler's blocks.
    pages: int = 1

    def blocks_of(self, given: Sequence[int]) -> Sequence[int]:
        if self.pages == 1:
            return given
        return [block * self.pages + page for block in given for page in range(self.pages)]


class Room(NamedTuple):
    """What a rank's buffers are made for."""

    rows: int
    requests: int
    device: torch.device
    # Up to so many rows, padding looks like decoding, so that a device's graph holds.
    decoding_rows: int = 0
    keyed: bool = False


class Lookup(NamedTuple):
    """How the attention operators find each row's keys."""

    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor


class GroupInputs(NamedTuple):
    """What attention needs to find a step's rows in one cache group."""

    slots: torch.Tensor
    lookup: Lookup


class ModelInputs(NamedTuple):
    token_ids: torch.Tensor
    positions: torch.Tensor
    # For the attention layers of each cache group.
    groups: Mapping[int, object]
    # [rows, 1]: each row's position, or -1 for padding.
    keys: torch.Tensor | None


class InputBuffers:
    """Holds nothing from one step to the next: each `fill` writes all that its step reads."""

    def __init__(self, groups: Mapping[int, GroupShape], room: Room) -> None:
        max_rows, max_requests, device, decoding_rows, keyed = room
        self._groups, self._decoding_rows = groups, decoding_rows
        self._block_size = min((group.block_size for group in groups.values()), default=max_rows)
        max_requests += max(decoding_rows, -(-max_rows // self._block_size))
        self._keys = Column("q", max_rows, device) if keyed else None
        self._token_ids = Column("q", max_rows, device)
        self._positions = Column("q", max_rows, device)
        # Attention takes these two on the host.
        self._query_starts = Column("i", max_requests + 1)
        self._seq_lens = Column("i", max_requests)
        self._slots = {group: Column("q", max_rows, device) for group in groups}
        self._tables = {
            group: Column("i", max_requests * shape.max_blocks, device)
            for group, shape in groups.items()
        }
        self._by_row = [
            self._token_ids,
            self._positions,
            *self._slots.values(),
            *filter(None, [self._keys]),
        ]

    def fill(self, step: Step, rows: int) -> Sequence[int]:
        """Returns where each row of the step lies in the model's result.

        The rows beyond the step's are requests that read the null block and write to none.
        """
        spans, padding = step.spans, rows - step.rows
        length = 1 if rows <= self._decoding_rows else self._block_size
        idle = range(step.rows, rows, length)
        positions = [span.positions for span in spans]
        self._token_ids.write(chain(*(span.tokens for span in spans), [0] * padding))
        self._positions.write(chain(*positions, [0] * padding))
        self._query_starts.write([*(s.first_row for s in spans), *idle, rows])
        self._seq_lens.write(
            [own.stop for own in positions] + [min(length, rows - i) for i in idle]
        )
        if self._keys:
            self._keys.write(chain(*positions, [-1] * padding))
        for group, shape in self._groups.items():
            size, max_blocks, _ = shape
            slots: list[int] = []
            for index, (span, own) in enumerate(zip(spans, positions, strict=True)):
                blocks = shape.blocks_of(span.request.blocks[group])
                self._tables[group].write(blocks, at=index * max_blocks)
                slots += (blocks[position // size] * size + position % size for position in own)
            for index in range(len(spans), len(spans) + len(idle)):
                self._tables[group].write([0], at=index * max_blocks)
            self._slots[group].write(slots + [-1] * padding)
        self._send(rows, len(spans) + len(idle))
        return range(rows)

    def fill_idle(self, rows: int) -> None:
        """One request of a few rows, which reads the null block and writes to none."""
        self._token_ids.write([0] * rows)
        self._positions.write([0] * rows)
        self._query_starts.write([0, rows])
        self._seq_lens.write([rows])
        if self._keys:
            self._keys.write([-1] * rows)
        for group, shape in self._groups.items():
            self._slots[group].write([-1] * rows)
            self._tables[group].write([0] * shape.max_blocks)
        self._send(rows, 1)

    def _send(self, rows: int, requests: int) -> None:
        for column in self._by_row:
            column.send(rows)
        for group, shape in self._groups.items():
            self._tables[group].send(requests * shape.max_blocks)

    def view(self, rows: int) -> ModelInputs:
        shared = self._query_starts.tensor, self._seq_lens.tensor
        groups = {
            group: GroupInputs(
                self._slots[group].tensor[:rows],
                Lookup(*shared, self._tables[group].tensor.view(-1, shape.max_blocks)),
            )
            for group, shape in self._groups.items()
        }
        keys = self._keys.tensor[:rows, None] if self._keys else None
        return ModelInputs(
            self._token_ids.tensor[:rows], self._positions.tensor[:rows], groups, keys
        )

    def tensors(self) -> list[torch.Tensor]:
        columns = *self._by_row, self._query_starts, self._seq_lens, *self._tables.values()
        return [column.tensor for column in columns]
