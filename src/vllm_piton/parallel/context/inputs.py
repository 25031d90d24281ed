"""The tensors that a rank's model reads when steps are split, in buffers that never move."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.batch.column import Column
from vllm_piton.batch.inputs import GroupShape, Lookup, ModelInputs, Room
from vllm_piton.batch.request import Blocks
from vllm_piton.batch.step import Step
from vllm_piton.graph.ir import leaves
from vllm_piton.parallel.context.partition import Read, Row, Split
from vllm_piton.parallel.context.rank import Spread


class Turn(NamedTuple):
    """What a rank does with one rank's keys and values, while the ring has them here."""

    slots: Tensor
    ring_slots: Tensor
    lookup: Lookup


class SplitInputs(NamedTuple):
    """What attention needs in one cache group. A step has either `slots` or `turns`."""

    spread: Spread
    # Of the gathered rows.
    slots: Tensor | None
    # The rank's own keys come first, and then those of the ranks before it.
    turns: list[Turn]
    lookup: Lookup


def ring_blocks(room: Room, block_size: int) -> int:
    """For one rank's keys of a step, with each request in blocks of its own, and the null block.

    A device may count a block for each read, of which a request has two.
    """
    return 1 + room.rows // block_size + min(2 * room.requests, room.rows)


class _LookupBuffers:
    def __init__(self, reads: int, width: int, device: torch.device) -> None:
        self._width = width
        self._starts, self._lengths = Column("i", reads + 1), Column("i", reads)
        self._table = Column("i", reads * width, device)
        self.lookup = Lookup(
            self._starts.tensor, self._lengths.tensor, self._table.tensor.view(-1, width)
        )

    def fill(self, reads: Sequence[Read], blocks: Blocks) -> None:
        self._starts.write(accumulate((read.rows for read in reads), initial=0))
        self._lengths.write(read.keys for read in reads)
        for index, read in enumerate(reads):
            self._table.write(blocks[read.request] or [0], at=index * self._width)
        self._table.send(len(reads) * self._width)


def _write_slots(column: Column, slots: list[int], rows: int) -> None:
    column.write(slots + [-1] * (rows - len(slots)))
    column.send(rows)


class _GroupBuffers:
    def __init__(self, spread: Spread, shape: GroupShape, room: Room, ring: bool) -> None:
        self._spread, self._block_size, self._room = spread, shape.block_size, room
        ranks, device, blocks = spread.rows.size, room.device, -(-room.rows // shape.block_size)
        padding = max(room.decoding_rows, blocks) * spread.row_senders
        reads = room.requests * max(2, spread.short) + padding
        self._cached = _LookupBuffers(reads, shape.max_blocks, device)
        self._slots = None if ring else Column("q", room.rows * ranks, device)
        self._turns = [
            (
                Column("q", room.rows, device),
                Column("q", room.rows, device),
                _LookupBuffers(2 * room.requests + 1, blocks, device),
            )
            for _ in range(ranks if ring else 0)
        ]

    def fill(self, split: Split, blocks: Blocks, rows: int) -> None:
        spread = self._spread
        if self._slots:
            slots = self._slots_of(split.gathered, blocks)
            _write_slots(self._slots, slots, rows * spread.rows.size)
        for turn in range(len(self._turns)):
            self._fill_turn(turn, split, blocks, rows)

        if spread.cache.size > 1:
            reads = split.cached_reads(split.gathered, spread.shard, spread.causal)
        elif self._turns:
            reads = split.cached_reads(split.rows_of(spread.rows.rank), spread.shard)
        else:
            reads = split.whole_reads(spread.rows.rank)
        self._cached.fill([*reads, *self._padding(reads, rows)], [*blocks, []])

    def view(self, rows: int) -> SplitInputs:
        turns = [
            Turn(slots.tensor[:rows], ring_slots.tensor[:rows], buffers.lookup)
            for slots, ring_slots, buffers in self._turns
        ]
        slots = self._slots.tensor[: rows * self._spread.rows.size] if self._slots else None
        return SplitInputs(self._spread, slots, turns, self._cached.lookup)

    def _slots_of(self, rows: Sequence[Row], blocks: Blocks) -> list[int]:
        size, index_of = self._block_size, self._spread.shard.index_of
        held = ((blocks[request], index_of(position)) for request, position in rows)
        return [-1 if at is None else own[at // size] * size + at % size for own, at in held]

    def _padding(self, reads: Sequence[Read], rows: int) -> list[Read]:
        """On the null block. In a small step these decode, so that a device's graph holds."""
        length = 1 if rows <= self._room.decoding_rows else self._block_size
        end = rows * self._spread.row_senders
        starts = [*range(sum(read.rows for read in reads), end, length), end]
        return [Read(-1, stop - start, stop - start) for start, stop in pairwise(starts)]

    def _fill_turn(self, turn: int, split: Split, blocks: Blocks, rows: int) -> None:
        (slots, ring_slots, buffers), ranks = self._turns[turn], self._spread.rows
        source, size = (ranks.rank - turn) % ranks.size, self._block_size
        arriving, counts = split.rows_of(source), split.ring_keys(source)
        _write_slots(slots, self._slots_of(arriving, blocks), rows)

        firsts = accumulate((-(-count // size) for count in counts), initial=1)
        held = [range(*ends) for ends in pairwise(firsts)]
        free = [iter(range(own.start * size, own.stop * size)) for own in held]
        _write_slots(ring_slots, [next(free[row.request], -1) for row in arriving], rows)

        reads = split.ring_reads(ranks.rank, source)
        if padding := rows - sum(read.rows for read in reads):
            reads.append(Read(-1, padding, 0))
        buffers.fill(reads, [*held, []])


class SplitBuffers:
    """Holds nothing from one step to the next. Its row counts are those of one rank."""

    def __init__(
        self, spread: Spread, groups: Mapping[int, GroupShape], room: Room, ring: bool
    ) -> None:
        self._spread = spread
        self._token_ids = Column("q", room.rows, room.device)
        self._positions = Column("q", room.rows, room.device)
        self._keys = Column("q", room.rows, room.device) if room.keyed else None
        self._shapes = groups
        self._groups = {n: _GroupBuffers(spread, shape, room, ring) for n, shape in groups.items()}

    def fill(self, step: Step, rows: int) -> Sequence[int]:
        """Returns where each row of the step lies once the ranks' rows are gathered."""
        spans, ranks = step.spans, self._spread.rows
        split = Split([span.positions for span in spans], ranks.size, self._spread.short)
        own = split.rows_of(ranks.rank)
        tokens = [spans[request].tokens[at - spans[request].first_position] for request, at in own]
        positions = [row.position for row in own]
        columns = (self._token_ids, tokens, 0), (self._positions, positions, 0)
        for column, values, padding in (*columns, (self._keys, positions, -1)):
            if column:
                column.write(values + [padding] * (rows - len(own)))
                column.send(rows)
        for index, shape in self._shapes.items():
            blocks = [shape.blocks_of(span.request.blocks[index]) for span in spans]
            self._groups[index].fill(split, blocks, rows)
        return split.restoring() or [0]

    def fill_idle(self, rows: int) -> None:
        self.fill(Step(()), rows)

    def view(self, rows: int) -> ModelInputs:
        keys = self._keys.tensor[:rows, None] if self._keys else None
        groups = {index: group.view(rows) for index, group in self._groups.items()}
        return ModelInputs(
            self._token_ids.tensor[:rows], self._positions.tensor[:rows], groups, keys
        )

    def tensors(self) -> list[Tensor]:
        return [each for each in leaves(self.view(1)) if isinstance(each, Tensor)]
