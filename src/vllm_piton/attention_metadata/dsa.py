"""Where each row finds its entries in a cache that `ops.sparse` picks from."""

from typing import NamedTuple

from torch import Tensor

from vllm_piton import ops
from vllm_piton.attention_metadata.builder import TokenLayout, upload
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.batch.step import Span
from vllm_piton.kv_cache.spec import LayerKVCache
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.group import Group


class DSAAddressing(NamedTuple):
    group: int
    max_blocks: int
    # Of one block, on this rank.
    entries: int
    # The tokens that make one entry. The last of them writes it.
    ratio: int
    shard: KVShard
    # Of the ranks that hold the same rows, those that share out the looking.
    lookers: Group


class DSALookup(NamedTuple):
    owners: Tensor
    lengths: Tensor
    block_table: Tensor


class DSAMetadata(NamedTuple):
    # For the rows of all the `ranks` that share a step.
    slots: Tensor
    ranks: Group
    looks: DSALookup
    all_looks: DSALookup
    # For this rank's share of its rows among the lookers.
    own_looks: DSALookup
    own_positions: Tensor

    def store(self, cache: LayerKVCache, key: Tensor, value: Tensor | None = None) -> None:
        """Both are [rows, width]."""
        key = self.ranks.all_gather_tokens(key).unsqueeze(1)
        value = None if value is None else self.ranks.all_gather_tokens(value).unsqueeze(1)
        ops.write_dsa_cache(key, value, *cache.dsa_args, self.slots)


class _LookColumns:
    def __init__(self, rows: int, room: BufferLimits) -> None:
        self.owners, self.lengths = (StagingBuffer("i", rows, room.device) for _ in range(2))

    def fill(self, looks: list[tuple[int, int]]) -> None:
        upload(self.owners, [owner for owner, _ in looks])
        upload(self.lengths, [length for _, length in looks])

    def view(self, rows: int, table: Tensor) -> DSALookup:
        return DSALookup(self.owners.tensor[:rows], self.lengths.tensor[:rows], table)


class DSAMetadataBuilder:
    def __init__(self, addressing: DSAAddressing, room: BufferLimits, ranks: Group) -> None:
        self._at, self._ranks, rows = addressing, ranks, room.max_num_tokens * ranks.size
        self._slots = StagingBuffer("q", rows, room.device)
        self._positions = StagingBuffer("q", room.max_num_tokens, room.device)
        # Its first row is for padding, which reads the null block.
        self._table = StagingBuffer(
            "i", (1 + room.max_num_reqs) * addressing.max_blocks, room.device
        )
        self._looks = _LookColumns(room.max_num_tokens, room)
        self._all = _LookColumns(rows, room) if ranks.size > 1 else self._looks
        self._own = (
            _LookColumns(room.max_num_tokens, room) if addressing.lookers.size > 1 else self._looks
        )

    def fill(self, deal: TokenLayout) -> None:
        spans, (group, width, _, ratio, _, lookers) = deal.step.spans, self._at
        for owner, span in enumerate(spans, 1):
            self._table.write(span.request.block_ids[group], offset=owner * width)
        self._table.copy_to_device((1 + len(spans)) * width)
        upload(
            self._slots,
            deal.to_gathered([slot for span in spans for slot in self._slots_of(span)], -1),
        )

        owned = zip(deal.per_token(range(1, len(spans) + 1)), deal.positions(), strict=True)
        looks, padding = [(owner, (position + 1) // ratio) for owner, position in owned], (0, 1)
        self._looks.fill(own := deal.to_local(looks, padding))
        if deal.pcp_group.size > 1:
            self._all.fill(deal.to_gathered(looks, padding))
        if lookers.size > 1:
            self._own.fill(own[lookers.rank :: lookers.size])
            upload(
                self._positions, deal.to_local(deal.positions(), 0)[lookers.rank :: lookers.size]
            )

    def _slots_of(self, span: Span) -> list[int]:
        group, _, size, ratio, shard, _ = self._at
        blocks = span.request.block_ids[group]
        held = (None if (p + 1) % ratio else shard.local_index(p // ratio) for p in span.positions)
        return [-1 if at is None else blocks[at // size] * size + at % size for at in held]

    def view(self, rows: int) -> DSAMetadata:
        table = self._table.tensor.view(-1, self._at.max_blocks)
        whole, own = rows * self._ranks.size, rows // self._at.lookers.size
        return DSAMetadata(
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
