"""Where each row finds its entries in a cache that `ops.sparse` picks from."""

from typing import NamedTuple

from torch import Tensor

from vllm_piton import ops
from vllm_piton.attention_metadata.builder import Deal, put
from vllm_piton.batch.column import Column
from vllm_piton.batch.inputs import Room
from vllm_piton.batch.step import Span
from vllm_piton.kv_cache.spec import LayerCache
from vllm_piton.parallel.context.partition import Shard
from vllm_piton.parallel.group import Group


class Addressing(NamedTuple):
    group: int
    max_blocks: int
    # Of one block, on this rank.
    entries: int
    # The tokens that make one entry. The last of them writes it.
    ratio: int
    shard: Shard
    # Of the ranks that hold the same rows, those that share out the looking.
    lookers: Group


class Looks(NamedTuple):
    owners: Tensor
    lengths: Tensor
    block_table: Tensor


class EntryInputs(NamedTuple):
    # For the rows of all the `ranks` that share a step.
    slots: Tensor
    ranks: Group
    looks: Looks
    all_looks: Looks
    # For this rank's share of its rows among the lookers.
    own_looks: Looks
    own_positions: Tensor

    def store(self, cache: LayerCache, key: Tensor, value: Tensor | None = None) -> None:
        """Both are [rows, width]."""
        key = self.ranks.gather_rows(key).unsqueeze(1)
        value = None if value is None else self.ranks.gather_rows(value).unsqueeze(1)
        ops.write_rows(key, value, *cache.picked, self.slots)


class _LookColumns:
    def __init__(self, rows: int, room: Room) -> None:
        self.owners, self.lengths = (Column("i", rows, room.device) for _ in range(2))

    def fill(self, looks: list[tuple[int, int]]) -> None:
        put(self.owners, [owner for owner, _ in looks])
        put(self.lengths, [length for _, length in looks])

    def view(self, rows: int, table: Tensor) -> Looks:
        return Looks(self.owners.tensor[:rows], self.lengths.tensor[:rows], table)


class EntryFeed:
    def __init__(self, addressing: Addressing, room: Room, ranks: Group) -> None:
        self._at, self._ranks, rows = addressing, ranks, room.rows * ranks.size
        self._slots = Column("q", rows, room.device)
        self._positions = Column("q", room.rows, room.device)
        # Its first row is for padding, which reads the null block.
        self._table = Column("i", (1 + room.requests) * addressing.max_blocks, room.device)
        self._looks = _LookColumns(room.rows, room)
        self._all = _LookColumns(rows, room) if ranks.size > 1 else self._looks
        self._own = _LookColumns(room.rows, room) if addressing.lookers.size > 1 else self._looks

    def fill(self, deal: Deal) -> None:
        spans, (group, width, _, ratio, _, lookers) = deal.step.spans, self._at
        for owner, span in enumerate(spans, 1):
            self._table.write(span.request.blocks[group], at=owner * width)
        self._table.send((1 + len(spans)) * width)
        put(
            self._slots,
            deal.gathered([slot for span in spans for slot in self._slots_of(span)], -1),
        )

        owned = zip(deal.by_row(range(1, len(spans) + 1)), deal.positions(), strict=True)
        looks, padding = [(owner, (position + 1) // ratio) for owner, position in owned], (0, 1)
        self._looks.fill(own := deal.own(looks, padding))
        if deal.ranks.size > 1:
            self._all.fill(deal.gathered(looks, padding))
        if lookers.size > 1:
            self._own.fill(own[lookers.rank :: lookers.size])
            put(self._positions, deal.own(deal.positions(), 0)[lookers.rank :: lookers.size])

    def _slots_of(self, span: Span) -> list[int]:
        group, _, size, ratio, shard, _ = self._at
        blocks = span.request.blocks[group]
        held = (None if (p + 1) % ratio else shard.index_of(p // ratio) for p in span.positions)
        return [-1 if at is None else blocks[at // size] * size + at % size for at in held]

    def view(self, rows: int) -> EntryInputs:
        table = self._table.tensor.view(-1, self._at.max_blocks)
        whole, own = rows * self._ranks.size, rows // self._at.lookers.size
        return EntryInputs(
            self._slots.tensor[:whole],
            self._ranks,
            self._looks.view(rows, table),
            self._all.view(whole, table),
            self._own.view(own, table),
            self._positions.tensor[:own],
        )

    def tensors(self) -> list[Tensor]:
        looks = (
            column
            for each in (self._looks, self._all, self._own)
            for column in (each.owners, each.lengths)
        )
        return [each.tensor for each in (self._slots, self._positions, self._table, *looks)]
