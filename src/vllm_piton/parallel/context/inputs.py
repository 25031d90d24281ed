"""The tensors that a rank's model reads when steps are split, in buffers that never move."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.batch.inputs import BlockTableShape, BufferLimits, ModelInputs, PagedLookup
from vllm_piton.batch.request import BlockIds
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.batch.step import Step
from vllm_piton.graph.ir import leaves
from vllm_piton.parallel.context.partition import KVRead, TokenIndex, TokenPartition
from vllm_piton.parallel.context.rank import ContextParallel


class RingStep(NamedTuple):
    """What a rank does with one rank's keys and values, while the ring has them here."""

    slots: Tensor
    ring_slots: Tensor
    lookup: PagedLookup


class ContextParallelInputs(NamedTuple):
    """What attention needs in one cache group. A step has either `slots` or `turns`."""

    context_parallel: ContextParallel
    # Of the gathered rows.
    slots: Tensor | None
    # The rank's own keys come first, and then those of the ranks before it.
    ring_steps: list[RingStep]
    lookup: PagedLookup


def num_ring_blocks(room: BufferLimits, block_size: int) -> int:
    """For one rank's keys of a step, with each request in blocks of its own, and the null block.

    A device may count a block for each read, of which a request has two.
    """
    return 1 + room.max_num_tokens // block_size + min(2 * room.max_num_reqs, room.max_num_tokens)


class _LookupBuffers:
    def __init__(self, reads: int, width: int, device: torch.device) -> None:
        self._max_num_blocks = width
        self._starts, self._lengths = StagingBuffer("i", reads + 1), StagingBuffer("i", reads)
        self._table = StagingBuffer("i", reads * width, device)
        self.lookup = PagedLookup(
            self._starts.tensor, self._lengths.tensor, self._table.tensor.view(-1, width)
        )

    def fill(self, reads: Sequence[KVRead], blocks: BlockIds) -> None:
        self._starts.write(accumulate((read.query_len for read in reads), initial=0))
        self._lengths.write(read.kv_len for read in reads)
        for index, read in enumerate(reads):
            self._table.write(blocks[read.request] or [0], offset=index * self._max_num_blocks)
        self._table.copy_to_device(len(reads) * self._max_num_blocks)


def _write_slots(column: StagingBuffer, slots: list[int], rows: int) -> None:
    column.write(slots + [-1] * (rows - len(slots)))
    column.copy_to_device(rows)


class _GroupBuffers:
    def __init__(
        self, spread: ContextParallel, shape: BlockTableShape, room: BufferLimits, ring: bool
    ) -> None:
        self._context_parallel, self._block_size, self._limits = spread, shape.block_size, room
        ranks, device, blocks = (
            spread.pcp_group.size,
            room.device,
            -(-room.max_num_tokens // shape.block_size),
        )
        padding = max(room.max_num_decode_tokens, blocks) * spread.num_query_ranks
        reads = room.max_num_reqs * max(2, spread.max_decode_len) + padding
        self._cached = _LookupBuffers(reads, shape.max_num_blocks, device)
        self._slots = None if ring else StagingBuffer("q", room.max_num_tokens * ranks, device)
        self._ring_steps = [
            (
                StagingBuffer("q", room.max_num_tokens, device),
                StagingBuffer("q", room.max_num_tokens, device),
                _LookupBuffers(2 * room.max_num_reqs + 1, blocks, device),
            )
            for _ in range(ranks if ring else 0)
        ]

    def fill(self, split: TokenPartition, blocks: BlockIds, rows: int) -> None:
        spread = self._context_parallel
        if self._slots:
            slots = self._slots_of(split.gathered, blocks)
            _write_slots(self._slots, slots, rows * spread.pcp_group.size)
        for turn in range(len(self._ring_steps)):
            self._fill_ring_step(turn, split, blocks, rows)

        if spread.dcp_group.size > 1:
            reads = split.cached_reads(split.gathered, spread.shard, spread.causal)
        elif self._ring_steps:
            reads = split.cached_reads(split.tokens_of(spread.pcp_group.rank), spread.shard)
        else:
            reads = split.unsharded_reads(spread.pcp_group.rank)
        self._cached.fill([*reads, *self._padding(reads, rows)], [*blocks, []])

    def view(self, rows: int) -> ContextParallelInputs:
        turns = [
            RingStep(slots.tensor[:rows], ring_slots.tensor[:rows], buffers.lookup)
            for slots, ring_slots, buffers in self._ring_steps
        ]
        slots = (
            self._slots.tensor[: rows * self._context_parallel.pcp_group.size]
            if self._slots
            else None
        )
        return ContextParallelInputs(self._context_parallel, slots, turns, self._cached.lookup)

    def _slots_of(self, rows: Sequence[TokenIndex], blocks: BlockIds) -> list[int]:
        size, index_of = self._block_size, self._context_parallel.shard.local_index
        held = ((blocks[request], index_of(position)) for request, position in rows)
        return [-1 if at is None else own[at // size] * size + at % size for own, at in held]

    def _padding(self, reads: Sequence[KVRead], rows: int) -> list[KVRead]:
        """On the null block. In a small step these decode, so that a device's graph holds."""
        length = 1 if rows <= self._limits.max_num_decode_tokens else self._block_size
        end = rows * self._context_parallel.num_query_ranks
        starts = [*range(sum(read.query_len for read in reads), end, length), end]
        return [KVRead(-1, stop - start, stop - start) for start, stop in pairwise(starts)]

    def _fill_ring_step(
        self, turn: int, split: TokenPartition, blocks: BlockIds, rows: int
    ) -> None:
        (slots, ring_slots, buffers), ranks = (
            self._ring_steps[turn],
            self._context_parallel.pcp_group,
        )
        source, size = (ranks.rank - turn) % ranks.size, self._block_size
        arriving, counts = split.tokens_of(source), split.ring_kv_lens(source)
        _write_slots(slots, self._slots_of(arriving, blocks), rows)

        firsts = accumulate((-(-count // size) for count in counts), initial=1)
        held = [range(*ends) for ends in pairwise(firsts)]
        free = [iter(range(own.start * size, own.stop * size)) for own in held]
        _write_slots(ring_slots, [next(free[row.request], -1) for row in arriving], rows)

        reads = split.ring_reads(ranks.rank, source)
        if padding := rows - sum(read.query_len for read in reads):
            reads.append(KVRead(-1, padding, 0))
        buffers.fill(reads, [*held, []])


class ContextParallelBuffers:
    """Holds nothing from one step to the next. Its row counts are those of one rank."""

    def __init__(
        self,
        spread: ContextParallel,
        groups: Mapping[int, BlockTableShape],
        room: BufferLimits,
        ring: bool,
    ) -> None:
        self._context_parallel = spread
        self._token_ids = StagingBuffer("q", room.max_num_tokens, room.device)
        self._positions = StagingBuffer("q", room.max_num_tokens, room.device)
        self._routing_keys = (
            StagingBuffer("q", room.max_num_tokens, room.device)
            if room.has_routing_positions
            else None
        )
        self._shapes = groups
        self._groups = {n: _GroupBuffers(spread, shape, room, ring) for n, shape in groups.items()}

    def fill(self, step: Step, rows: int) -> Sequence[int]:
        """Returns where each row of the step lies once the ranks' rows are gathered."""
        spans, ranks = step.spans, self._context_parallel.pcp_group
        split = TokenPartition(
            [span.positions for span in spans], ranks.size, self._context_parallel.max_decode_len
        )
        own = split.tokens_of(ranks.rank)
        tokens = [spans[request].tokens[at - spans[request].first_position] for request, at in own]
        positions = [row.position for row in own]
        columns = (self._token_ids, tokens, 0), (self._positions, positions, 0)
        for column, values, padding in (*columns, (self._routing_keys, positions, -1)):
            if column:
                column.write(values + [padding] * (rows - len(own)))
                column.copy_to_device(rows)
        for index, shape in self._shapes.items():
            blocks = [shape.kernel_block_ids(span.request.block_ids[index]) for span in spans]
            self._groups[index].fill(split, blocks, rows)
        return split.restore_indices() or [0]

    def fill_dummy(self, rows: int) -> None:
        self.fill(Step(()), rows)

    def view(self, rows: int) -> ModelInputs:
        keys = self._routing_keys.tensor[:rows, None] if self._routing_keys else None
        groups = {index: group.view(rows) for index, group in self._groups.items()}
        return ModelInputs(
            self._token_ids.tensor[:rows], self._positions.tensor[:rows], groups, keys
        )

    def tensors(self) -> list[Tensor]:
        return [each for each in leaves(self.view(1)) if isinstance(each, Tensor)]
