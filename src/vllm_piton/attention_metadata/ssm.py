"""Where the state-space layers find each request's state, and where they leave the next.

The state after n tokens goes into the block of token n - 1, so that a full block holds the state at
its end, as the prefix cache expects. Those after drafts go into the spare blocks that follow.
Rolling back is then only a matter of which block the next step reads.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from torch import Tensor

from vllm_piton.attention_metadata.builder import Deal, put
from vllm_piton.attention_metadata.token_order import Order, OrderFeed
from vllm_piton.batch.column import Column
from vllm_piton.batch.inputs import Room
from vllm_piton.batch.request import Kept, Request
from vllm_piton.batch.step import Span
from vllm_piton.parallel.group import Group


class StateInputs(NamedTuple):
    """As `ops.states` takes them, for all the rows of a step in their order."""

    order: Order
    depths: Tensor
    sources: Tensor
    targets: Tensor
    short: int


class StateFeed:
    def __init__(
        self, groups: Iterable[int], block_size: int, room: Room, ranks: Group, short: int
    ) -> None:
        self._size, self._ranks, self._short = block_size, ranks, short
        rows, device = room.rows * ranks.size, room.device
        self._order, self._depths = OrderFeed(room, ranks), Column("i", rows, device)
        self._blocks = {
            group: (Column("i", rows, device), Column("i", rows, device)) for group in groups
        }
        # Those whose drafts have reached the end of a block.
        self._crossing: list[tuple[Request, Kept]] = []

    @property
    def unsettled(self) -> list[str]:
        return [request.id for request, _ in self._crossing]

    def settle(self) -> Iterator[tuple[int, int]]:
        """Once their drafts are judged: the blocks to copy, so that each full one has its state."""
        crossing, self._crossing = self._crossing, []
        for request, kept in crossing:
            last, rest = divmod(kept.tokens, self._size)
            for blocks in (request.blocks[group] for group in self._blocks):
                if request.computed >= (last + 1) * self._size and blocks[last]:
                    yield blocks[kept.block + self._size - rest], blocks[last]

    def fill(self, deal: Deal) -> None:
        spans, padding = deal.step.spans, deal.rows * deal.ranks.size - deal.step.rows
        self._order.fill(deal)
        put(
            self._depths,
            [depth for span in spans for depth in range(len(span.tokens))] + [0] * padding,
        )
        moves = list(map(self._move, spans))
        for group, (sources, targets) in self._blocks.items():
            read, written = list[int](), list[int]()
            for span, (source, own) in zip(spans, moves, strict=True):
                blocks, rows = span.request.blocks[group], len(span.tokens)
                read += [blocks[source] if span.first_position else -1] * rows
                written += [-1] * (rows - len(own)) + [blocks[index] for index in own]
            put(sources, read + [-1] * padding)
            put(targets, written + [-1] * padding)

    def _move(self, span: Span) -> tuple[int, Sequence[int]]:
        """The indices of the block that it reads, and of those that its last rows write."""
        request, start, drafts = span.request, span.first_position, len(span.draws[1:])
        before = request.kept or Kept(start, (start - 1) // self._size)
        tokens, blocks = span.positions.stop - drafts, request.blocks[min(self._blocks)]
        # The scheduler counts the room for drafts, and so may have skipped the first.
        index = next(each for each in count((tokens - 1) // self._size) if blocks[each])
        request.kept = Kept(tokens, index)
        if (tokens + drafts) // self._size > tokens // self._size:
            self._crossing.append((request, request.kept))
        return before.block + start - before.tokens, range(index, index + drafts + 1)

    def view(self, group: int, rows: int) -> StateInputs:
        whole = rows * self._ranks.size
        by_row = (each.tensor[:whole] for each in (self._depths, *self._blocks[group]))
        depths, sources, targets = by_row
        return StateInputs(self._order.view(rows), depths, sources, targets, self._short)

    def tensors(self) -> list[Tensor]:
        blocks = (column for both in self._blocks.values() for column in both)
        return [*self._order.tensors(), *(column.tensor for column in (self._depths, *blocks))]
