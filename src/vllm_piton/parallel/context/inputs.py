"""The model's inputs and attention metadata under PCP and DCP, in fixed buffers."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.batch.inputs import BlockTableShape, BufferLimits, ModelInputs, PagedLookup
from vllm_piton.batch.request import BlockIds
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.batch.step import Step
from vllm_piton.parallel.context.partition import KVRead, TokenIndex, TokenPartition
from vllm_piton.parallel.context.rank import ContextParallel


class RingStep(NamedTuple):
    """The metadata for one step of ring attention, while this rank holds one rank's K and V.

    `slots` is their slot mapping in the KV cache, and `ring_slots` in the ring's scratch cache.
    """

    slots: Tensor
    ring_slots: Tensor
    lookup: PagedLookup


class ContextParallelInputs(NamedTuple):
    """Attention metadata of one KV cache group. A step has either `slots` or `ring_steps`."""

    context_parallel: ContextParallel
    # The slot mapping of the all-gathered tokens.
    slots: Tensor | None
    # This rank's K and V come first, then those of each preceding rank around the ring.
    ring_steps: list[RingStep]
    lookup: PagedLookup


def num_ring_blocks(limits: BufferLimits, block_size: int) -> int:
    """Return the number of blocks in the ring's scratch KV cache, including the null block.

    It holds one rank's K and V of a step, with separate blocks for each request. A device may count
    a block for each read, and a request has up to two reads.
    """
    return (
        1
        + limits.max_num_tokens // block_size
        + min(2 * limits.max_num_reqs, limits.max_num_tokens)
    )


class _LookupBuffers:
    """Fixed buffers for the query starts, sequence lengths and block table of some reads."""

    def __init__(self, max_reads: int, max_num_blocks: int, device: torch.device) -> None:
        self._max_num_blocks = max_num_blocks
        self._starts = StagingBuffer("i", max_reads + 1)
        self._lengths = StagingBuffer("i", max_reads)
        self._table = StagingBuffer("i", max_reads * max_num_blocks, device)
        self.inputs = self._starts, self._lengths, self._table

    @property
    def lookup(self) -> PagedLookup:
        table = self._table.tensor.view(-1, self._max_num_blocks)
        return PagedLookup(self._starts.tensor, self._lengths.tensor, table)

    def fill(self, reads: Sequence[KVRead], blocks: BlockIds) -> None:
        self._starts.write(accumulate((read.query_len for read in reads), initial=0))
        self._lengths.write(read.kv_len for read in reads)
        for index, read in enumerate(reads):
            self._table.write(blocks[read.request] or [0], offset=index * self._max_num_blocks)


def _write_slots(buffer: StagingBuffer, slots: list[int], num_tokens: int) -> None:
    buffer.write(slots + [-1] * (num_tokens - len(slots)))


class _GroupBuffers:
    """The fixed buffers behind one KV cache group's `ContextParallelInputs`."""

    def __init__(
        self,
        context_parallel: ContextParallel,
        shape: BlockTableShape,
        limits: BufferLimits,
        ring: bool,
    ) -> None:
        self._context_parallel = context_parallel
        self._block_size = shape.block_size
        self._limits = limits
        pcp_size = context_parallel.pcp_group.size
        device = limits.device
        num_blocks = -(-limits.max_num_tokens // shape.block_size)
        padding = max(limits.max_num_decode_tokens, num_blocks) * context_parallel.num_query_ranks
        max_reads = limits.max_num_reqs * max(2, context_parallel.max_decode_len) + padding
        self._cached = _LookupBuffers(max_reads, shape.max_num_blocks, device)
        self._slots = None if ring else StagingBuffer("q", limits.max_num_tokens * pcp_size, device)
        self._ring_steps = [
            (
                StagingBuffer("q", limits.max_num_tokens, device),
                StagingBuffer("q", limits.max_num_tokens, device),
                _LookupBuffers(2 * limits.max_num_reqs + 1, num_blocks, device),
            )
            for _ in range(pcp_size if ring else 0)
        ]

    def fill(self, partition: TokenPartition, blocks: BlockIds, num_tokens: int) -> None:
        cp = self._context_parallel
        if self._slots:
            slots = self._slots_of(partition.gathered, blocks)
            _write_slots(self._slots, slots, num_tokens * cp.pcp_group.size)
        for ring_step in range(len(self._ring_steps)):
            self._fill_ring_step(ring_step, partition, blocks, num_tokens)

        if cp.dcp_group.size > 1:
            reads = partition.cached_reads(partition.gathered, cp.shard, cp.causal)
        elif self._ring_steps:
            reads = partition.cached_reads(partition.tokens_of(cp.pcp_group.rank), cp.shard)
        else:
            reads = partition.unsharded_reads(cp.pcp_group.rank)
        self._cached.fill([*reads, *self._padding(reads, num_tokens)], [*blocks, []])

    def view(self, num_tokens: int) -> ContextParallelInputs:
        ring_steps = [
            RingStep(slots.tensor[:num_tokens], ring_slots.tensor[:num_tokens], buffers.lookup)
            for slots, ring_slots, buffers in self._ring_steps
        ]
        slots = (
            self._slots.tensor[: num_tokens * self._context_parallel.pcp_group.size]
            if self._slots
            else None
        )
        return ContextParallelInputs(self._context_parallel, slots, ring_steps, self._cached.lookup)

    def inputs(self) -> list[StepInput]:
        ring = (x for *slots, reads in self._ring_steps for x in (*slots, *reads.inputs))
        return [*self._cached.inputs, *filter(None, [self._slots]), *ring]

    def _slots_of(self, tokens: Sequence[TokenIndex], blocks: BlockIds) -> list[int]:
        """Return the slot mapping of `tokens`, with -1 for those that another DCP rank caches."""
        size, local_index = self._block_size, self._context_parallel.shard.local_index
        located = ((blocks[request], local_index(position)) for request, position in tokens)
        return [
            -1 if index is None else block_ids[index // size] * size + index % size
            for block_ids, index in located
        ]

    def _padding(self, reads: Sequence[KVRead], num_tokens: int) -> list[KVRead]:
        """Return dummy reads of the null block for the padding tokens.

        In a small step they look like decodes, so that the device's captured graph stays valid.
        """
        length = 1 if num_tokens <= self._limits.max_num_decode_tokens else self._block_size
        end = num_tokens * self._context_parallel.num_query_ranks
        starts = [*range(sum(read.query_len for read in reads), end, length), end]
        return [KVRead(-1, stop - start, stop - start) for start, stop in pairwise(starts)]

    def _fill_ring_step(
        self, ring_step: int, partition: TokenPartition, blocks: BlockIds, num_tokens: int
    ) -> None:
        (slots, ring_slots, buffers) = self._ring_steps[ring_step]
        pcp_group = self._context_parallel.pcp_group
        source, block_size = (pcp_group.rank - ring_step) % pcp_group.size, self._block_size
        arriving, kv_lens = partition.tokens_of(source), partition.ring_kv_lens(source)
        _write_slots(slots, self._slots_of(arriving, blocks), num_tokens)

        first_blocks = accumulate((-(-kv_len // block_size) for kv_len in kv_lens), initial=1)
        ring_block_ids = [range(*ends) for ends in pairwise(first_blocks)]
        free = [
            iter(range(block_ids.start * block_size, block_ids.stop * block_size))
            for block_ids in ring_block_ids
        ]
        _write_slots(ring_slots, [next(free[token.request], -1) for token in arriving], num_tokens)

        reads = partition.ring_reads(pcp_group.rank, source)
        if padding := num_tokens - sum(read.query_len for read in reads):
            reads.append(KVRead(-1, padding, 0))
        buffers.fill(reads, [*ring_block_ids, []])


class ContextParallelBuffers:
    """Input buffers under context parallelism. All token counts are per PCP rank.

    No state carries over between steps: each `fill` writes everything that its step reads.
    """

    def __init__(
        self,
        context_parallel: ContextParallel,
        groups: Mapping[int, BlockTableShape],
        limits: BufferLimits,
        ring: bool,
    ) -> None:
        self._context_parallel = context_parallel
        self._token_ids = StagingBuffer("q", limits.max_num_tokens, limits.device)
        self._positions = StagingBuffer("q", limits.max_num_tokens, limits.device)
        self._routing_positions = (
            StagingBuffer("q", limits.max_num_tokens, limits.device)
            if limits.has_routing_positions
            else None
        )
        self._shapes = groups
        self._groups = {
            n: _GroupBuffers(context_parallel, shape, limits, ring) for n, shape in groups.items()
        }

    def fill(self, step: Step, num_tokens: int) -> Sequence[int]:
        """Write this rank's share of `step`, padded to `num_tokens`.

        Returns the index of each of the step's tokens in the all-gathered hidden states.
        """
        spans, pcp_group = step.spans, self._context_parallel.pcp_group
        partition = TokenPartition(
            [span.positions for span in spans],
            pcp_group.size,
            self._context_parallel.max_decode_len,
        )
        local = partition.tokens_of(pcp_group.rank)
        tokens = [
            spans[request].tokens[position - spans[request].first_position]
            for request, position in local
        ]
        positions = [token.position for token in local]
        buffers = (self._token_ids, tokens, 0), (self._positions, positions, 0)
        for buffer, values, padding in (*buffers, (self._routing_positions, positions, -1)):
            if buffer:
                buffer.write(values + [padding] * (num_tokens - len(local)))
        for index, shape in self._shapes.items():
            blocks = [shape.kernel_block_ids(span.request.block_ids[index]) for span in spans]
            self._groups[index].fill(partition, blocks, num_tokens)
        return partition.restore_indices() or [0]

    def fill_dummy(self, num_tokens: int) -> None:
        """Write `num_tokens` dummy tokens, which read the null block and write no KV."""
        self.fill(Step(()), num_tokens)

    def view(self, num_tokens: int) -> ModelInputs:
        """Return views of the buffers for a step of `num_tokens` tokens."""
        routing_positions = (
            self._routing_positions.tensor[:num_tokens, None] if self._routing_positions else None
        )
        groups = {index: group.view(num_tokens) for index, group in self._groups.items()}
        return ModelInputs(
            self._token_ids.tensor[:num_tokens],
            self._positions.tensor[:num_tokens],
            groups,
            routing_positions,
        )

    @property
    def token_ids(self) -> Tensor:
        """The whole buffer of token ids."""
        return self._token_ids.tensor

    def inputs(self) -> list[StepInput]:
        """Return every buffer, to be uploaded, and for graph capture to treat as an input."""
        per_token = filter(None, (self._token_ids, self._positions, self._routing_positions))
        return [*per_token, *(x for group in self._groups.values() for x in group.inputs())]
