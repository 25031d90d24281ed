"""Block indices for SSM layers (Mamba 2, gated delta net): where each state is read and written.

The SSM state after n tokens goes into the block of token n - 1. A full block therefore holds the
state at its end, as the prefix cache expects. The state after each draft token goes into one of the
spare blocks that follow, so rejecting drafts only changes which block the next step reads.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.attention_metadata.token_order import TokenOrder, TokenOrderBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.request import Request, SsmStateLocation
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.batch.step import Span
from vllm_piton.parallel.group import Group


class SSMMetadata(NamedTuple):
    """One step's inputs for the operators of `ops/ssm.py`. Tensors are per token, in step order."""

    order: TokenOrder
    # Each token's index among its request's tokens of this step.
    query_offsets: Tensor
    # The block with the request's initial state, or -1 to start from zeros.
    src_blocks: Tensor
    # The block that takes the state after the token, or -1 if that state is not kept.
    dst_blocks: Tensor
    # A request with more tokens than this keeps only the state after its last token.
    max_decode_len: int


class SSMMetadataBuilder:
    """Builds the `SSMMetadata` of each KV cache group in `group_ids`.

    `fill` also records in each request where its state now lies, so call it once for each step.
    """

    def __init__(
        self,
        group_ids: Iterable[int],
        block_size: int,
        limits: BufferLimits,
        pcp_group: Group,
        max_decode_len: int,
    ) -> None:
        self._block_size, self._pcp_group = block_size, pcp_group
        self._max_decode_len = max_decode_len
        size, device = limits.max_num_tokens * pcp_group.size, limits.device
        self._order = TokenOrderBuilder(limits, pcp_group)
        self._query_offsets = StagingBuffer("i", size, device)
        # By KV cache group: the blocks to read, and the blocks to write.
        self._blocks = {
            group_id: (StagingBuffer("i", size, device), StagingBuffer("i", size, device))
            for group_id in group_ids
        }
        self._first_group = min(self._blocks, default=0)
        # The requests whose draft tokens reached the end of a block in the last step.
        self._crossing: list[tuple[Request, SsmStateLocation]] = []

    @property
    def pending_request_ids(self) -> list[str]:
        """The requests whose drafts must be verified before `take_block_copies` is called."""
        return [request.id for request, _ in self._crossing]

    def take_block_copies(self) -> Iterator[tuple[int, int]]:
        """Yield a (source, destination) copy for each block that accepted drafts have completed.

        The state at the end of such a block lies in a spare block, and must move to the full one.
        """
        crossing, self._crossing = self._crossing, []
        for request, location in crossing:
            index, offset = divmod(location.num_tokens, self._block_size)
            for block_ids in (request.block_ids[group_id] for group_id in self._blocks):
                is_full = request.num_computed_tokens >= (index + 1) * self._block_size
                if is_full and block_ids[index]:
                    source = location.block_index + self._block_size - offset
                    yield block_ids[source], block_ids[index]

    def fill(self, layout: TokenLayout) -> None:
        """Write the step's block indices, and update each request's `ssm_state_location`."""
        spans = layout.step.spans
        num_padding = layout.num_padded_tokens * layout.pcp_group.size - layout.step.num_tokens
        self._order.fill(layout)
        offsets: list[int] = []
        for span in spans:
            offsets += range(len(span.tokens))
        self._query_offsets.write(offsets + [0] * num_padding)
        moves = list(map(self._advance, spans))
        nowhere = array("i", [-1]) * (len(offsets) + num_padding)
        for group_id, (read_buffer, write_buffer) in self._blocks.items():
            reads, writes = nowhere[:], nowhere[:]
            for span, (source, targets) in zip(spans, moves, strict=True):
                request, first_index, first_position, tokens, _ = span
                block_ids, end = request.block_ids[group_id], first_index + len(tokens)
                if first_position:
                    reads[first_index:end] = array("i", [block_ids[source]]) * len(tokens)
                for index, target in enumerate(targets, end - len(targets)):
                    writes[index] = block_ids[target]
            read_buffer.write(reads)
            write_buffer.write(writes)

    def _advance(self, span: Span) -> tuple[int, Sequence[int]]:
        """Return the block table index that a span reads, and those that its last tokens write."""
        request, _, start, tokens, sample_indices = span
        num_drafts, block_size = max(len(sample_indices) - 1, 0), self._block_size
        seq_len, block_ids = start + len(tokens) - num_drafts, request.block_ids[self._first_group]
        last_len, last_index = request.ssm_state_location or (start, (start - 1) // block_size)
        index = (seq_len - 1) // block_size
        # The scheduler counts the slots for drafts, so it may have left the first block null.
        while not block_ids[index]:
            index += 1
        request.ssm_state_location = SsmStateLocation(seq_len, index)
        if (seq_len + num_drafts) // block_size > seq_len // block_size:
            self._crossing.append((request, request.ssm_state_location))
        # Each draft that the last step accepted moves the current state one block on.
        return last_index + start - last_len, range(index, index + num_drafts + 1)

    def view(self, group_id: int, num_tokens: int) -> SSMMetadata:
        """Return one group's views, for a step of `num_tokens` padded tokens on each PCP rank."""
        size = num_tokens * self._pcp_group.size
        offsets, reads, writes = (
            buffer.tensor[:size] for buffer in (self._query_offsets, *self._blocks[group_id])
        )
        order = self._order.view(num_tokens)
        return SSMMetadata(order, offsets, reads, writes, self._max_decode_len)

    def inputs(self) -> list[StepInput]:
        """Return the buffers that `fill` writes."""
        blocks = (buffer for pair in self._blocks.values() for buffer in pair)
        return [*self._order.inputs(), self._query_offsets, *blocks]
