"""Where the state-space layers find each request's state, and where they leave the next.

The state after n tokens goes into the block of token n - 1, so that a full block holds the state at
its end, as the prefix cache expects. Those after drafts go into the spare blocks that follow.
Rolling back is then only a matter of which block the next step reads.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.batch.column import Column
from vllm_piton.batch.inputs import Room
from vllm_piton.batch.request import Kept, Request
from vllm_piton.batch.step import Span
from vllm_piton.feeds.feed import Deal, put
from vllm_piton.feeds.rows import StartsFeed
from vllm_piton.parallel.group import Group


class StateInputs(NamedTuple):
    """As `ops.states` takes them, for all the rows of a step in their order."""

    query_starts: Tensor
    depths: Tensor
    sources: Tensor
    targets: Tensor
    short: int
    ranks: Group
    # Each row's place among the gathered ones, and which are this rank's own.
    places: Tensor
    own: Tensor

    def whole(self, x: Tensor) -> Tensor:
        """A recurrence needs every row, so each of the ranks that share them runs all of it."""
        return (
            x if self.ranks.size == 1 else torch.embedding(self.ranks.gather_rows(x), self.places)
        )

    def share(self, x: Tensor) -> Tensor:
        return x if self.ranks.size == 1 else torch.embedding(x, self.own)


class StateFeed:
    def __init__(
        self, groups: Iterable[int], block_size: int, room: Room, ranks: Group, short: int
    ) -> None:
        self._size, self._ranks, self._short = block_size, ranks, short
        rows, device = room.rows * ranks.size, room.device
        self._starts, self._depths = StartsFeed(rows), Column("i", rows, device)
        self._blocks = {
            group: (Column("i", rows, device), Column("i", rows, device)) for group in groups
        }
        self._places, self._own = Column("q", rows, device), Column("q", room.rows, device)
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
        self._starts.fill(deal)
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
        if deal.ranks.size > 1:
            put(self._places, [*deal.places[: deal.step.rows], *[0] * padding])
            put(self._own, deal.own(range(deal.step.rows), 0))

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
        order = self._places.tensor[:whole], self._own.tensor[:rows]
        return StateInputs(
            self._starts.view(whole), depths, sources, targets, self._short, self._ranks, *order
        )

    def tensors(self) -> list[Tensor]:
        blocks = (column for both in self._blocks.values() for column in both)
        columns = self._depths, self._places, self._own, *blocks
        return [*self._starts.tensors(), *(column.tensor for column in columns)]
