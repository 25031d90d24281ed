"""Where the state-space layers find each request's state, and where they leave the next.

The state after n tokens goes into the block of token n - 1, so that a full block holds the state at
its end, as the prefix cache expects. Those after drafts go into the spare blocks that follow.
Rolling back is then only a matter of which block the next step reads.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout, upload
from vllm_piton.attention_metadata.token_order import TokenOrder, TokenOrderBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.request import Request, SsmStateLocation
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.batch.step import Span
from vllm_piton.parallel.group import Group


class SSMMetadata(NamedTuple):
    """As `ops.states` takes them, for all the rows of a step in their order."""

    order: TokenOrder
    depths: Tensor
    sources: Tensor
    targets: Tensor
    short: int


class SSMMetadataBuilder:
    def __init__(
        self, groups: Iterable[int], block_size: int, room: BufferLimits, ranks: Group, short: int
    ) -> None:
        self._size, self._ranks, self._short = block_size, ranks, short
        rows, device = room.max_num_tokens * ranks.size, room.device
        self._order, self._depths = TokenOrderBuilder(room, ranks), StagingBuffer("i", rows, device)
        self._blocks = {
            group: (StagingBuffer("i", rows, device), StagingBuffer("i", rows, device))
            for group in groups
        }
        # Those whose drafts have reached the end of a block.
        self._crossing: list[tuple[Request, SsmStateLocation]] = []

    @property
    def pending_request_ids(self) -> list[str]:
        return [request.id for request, _ in self._crossing]

    def take_block_copies(self) -> Iterator[tuple[int, int]]:
        """Once their drafts are judged: the blocks to copy, so that each full one has its state."""
        crossing, self._crossing = self._crossing, []
        for request, kept in crossing:
            last, rest = divmod(kept.num_tokens, self._size)
            for blocks in (request.block_ids[group] for group in self._blocks):
                if request.num_computed_tokens >= (last + 1) * self._size and blocks[last]:
                    yield blocks[kept.block_index + self._size - rest], blocks[last]

    def fill(self, deal: TokenLayout) -> None:
        spans, padding = (
            deal.step.spans,
            deal.num_padded_tokens * deal.pcp_group.size - deal.step.num_tokens,
        )
        self._order.fill(deal)
        upload(
            self._depths,
            [depth for span in spans for depth in range(len(span.tokens))] + [0] * padding,
        )
        moves = list(map(self._move, spans))
        for group, (sources, targets) in self._blocks.items():
            read, written = list[int](), list[int]()
            for span, (source, own) in zip(spans, moves, strict=True):
                blocks, rows = span.request.block_ids[group], len(span.tokens)
                read += [blocks[source] if span.first_position else -1] * rows
                written += [-1] * (rows - len(own)) + [blocks[index] for index in own]
            upload(sources, read + [-1] * padding)
            upload(targets, written + [-1] * padding)

    def _move(self, span: Span) -> tuple[int, Sequence[int]]:
        """The indices of the block that it reads, and of those that its last rows write."""
        request, start, drafts = span.request, span.first_position, len(span.sample_indices[1:])
        before = request.ssm_state_location or SsmStateLocation(start, (start - 1) // self._size)
        tokens, blocks = span.positions.stop - drafts, request.block_ids[min(self._blocks)]
        # The scheduler counts the room for drafts, and so may have skipped the first.
        index = next(each for each in count((tokens - 1) // self._size) if blocks[each])
        request.ssm_state_location = SsmStateLocation(tokens, index)
        if (tokens + drafts) // self._size > tokens // self._size:
            self._crossing.append((request, request.ssm_state_location))
        return before.block_index + start - before.num_tokens, range(index, index + drafts + 1)

    def view(self, group: int, rows: int) -> SSMMetadata:
        whole = rows * self._ranks.size
        by_row = (each.tensor[:whole] for each in (self._depths, *self._blocks[group]))
        depths, sources, targets = by_row
        return SSMMetadata(self._order.view(rows), depths, sources, targets, self._short)

    def tensors(self) -> list[Tensor]:
        blocks = (column for both in self._blocks.values() for column in both)
        return [*self._order.tensors(), *(column.tensor for column in (self._depths, *blocks))]
