"""Slot mappings and block tables for DSA (DeepSeek sparse attention) and DeepSeek V4's caches.

Such a KV cache holds *entries*: one for each token, or one for each `compress_ratio` tokens. The
operators of `ops/dsa.py` take a length and a block table for each query token.
"""

from typing import NamedTuple

from torch import Tensor

from vllm_piton import ops
from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.batch.step import Span
from vllm_piton.kv_cache.spec import LayerKVCache
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.group import Group


class DSAAddressing(NamedTuple):
    """How positions map to the slots of a DSA cache. Layers that agree on it share a builder."""

    group_id: int
    # The width of a request's block table.
    max_num_blocks: int
    # On this rank.
    entries_per_block: int
    # The number of tokens that make one entry. The last of these tokens writes the entry.
    compress_ratio: int
    # The entries that this rank holds under DCP.
    shard: KVShard
    # The TP ranks that split the query tokens between them (`enable_dsa_cp`).
    dsa_cp_group: Group


class DSALookup(NamedTuple):
    """Token i sees the first `num_entries[i]` entries of `block_table[table_rows[i]]`."""

    table_rows: Tensor
    num_entries: Tensor
    block_table: Tensor


class DSAMetadata(NamedTuple):
    """One step's inputs for the layers that read or write a DSA cache."""

    # For the tokens of all PCP ranks, in gathered order. A token with -1 writes no entry here.
    slot_mapping: Tensor
    pcp_group: Group
    # For this rank's tokens.
    lookup: DSALookup
    # For the tokens of all PCP ranks, in gathered order.
    gathered_lookup: DSALookup
    # For the tokens that this rank takes within its DSA-CP group.
    dsa_cp_lookup: DSALookup
    # The positions of the same tokens. Filled only if that group has several ranks.
    dsa_cp_positions: Tensor

    def write_kv(self, cache: LayerKVCache, key: Tensor, value: Tensor | None = None) -> None:
        """All-gather `key` and `value` [num_tokens, head_size] over PCP, and cache them."""
        key = self.pcp_group.all_gather_tokens(key).unsqueeze(1)
        value = None if value is None else self.pcp_group.all_gather_tokens(value).unsqueeze(1)
        ops.write_dsa_cache(key, value, *cache.dsa_args, self.slot_mapping)


class _LookupBuffers:
    def __init__(self, max_num_tokens: int, limits: BufferLimits) -> None:
        self.table_rows, self.num_entries = (
            StagingBuffer("i", max_num_tokens, limits.device) for _ in range(2)
        )

    def fill(self, lookups: list[tuple[int, int]]) -> None:
        self.table_rows.write([row for row, _ in lookups])
        self.num_entries.write([count for _, count in lookups])

    def view(self, num_tokens: int, block_table: Tensor) -> DSALookup:
        return DSALookup(
            self.table_rows.tensor[:num_tokens], self.num_entries.tensor[:num_tokens], block_table
        )


class DSAMetadataBuilder:
    """Builds the one `DSAMetadata` that all layers with the same `DSAAddressing` share."""

    def __init__(self, addressing: DSAAddressing, limits: BufferLimits, pcp_group: Group) -> None:
        self._addressing, self._pcp_group = addressing, pcp_group
        max_local, max_gathered = limits.max_num_tokens, limits.max_num_tokens * pcp_group.size
        self._slot_mapping = StagingBuffer("q", max_gathered, limits.device)
        self._positions = StagingBuffer("q", max_local, limits.device)
        # Row 0 stays zero, so that padding tokens read the null block.
        table_size = (1 + limits.max_num_reqs) * addressing.max_num_blocks
        self._block_table = StagingBuffer("i", table_size, limits.device)
        self._local = _LookupBuffers(max_local, limits)
        self._gathered = _LookupBuffers(max_gathered, limits) if pcp_group.size > 1 else self._local
        has_dsa_cp = addressing.dsa_cp_group.size > 1
        self._dsa_cp = _LookupBuffers(max_local, limits) if has_dsa_cp else self._local

    def fill(self, layout: TokenLayout) -> None:
        """Write the step's block table, slot mapping and per-token lookups."""
        spans, (group_id, width, _, ratio, _, dsa_cp) = layout.step.spans, self._addressing
        for row, span in enumerate(spans, 1):
            self._block_table.write(span.request.block_ids[group_id], offset=row * width)
        slots = [slot for span in spans for slot in self._slots_of(span)]
        self._slot_mapping.write(layout.to_gathered(slots, -1))

        tokens = zip(layout.per_token(range(1, len(spans) + 1)), layout.positions(), strict=True)
        lookups, padding = [(row, (position + 1) // ratio) for row, position in tokens], (0, 1)
        self._local.fill(local := layout.to_local(lookups, padding))
        if layout.pcp_group.size > 1:
            self._gathered.fill(layout.to_gathered(lookups, padding))
        if dsa_cp.size > 1:
            self._dsa_cp.fill(local[dsa_cp.rank :: dsa_cp.size])
            positions = layout.to_local(layout.positions(), 0)
            self._positions.write(positions[dsa_cp.rank :: dsa_cp.size])

    def _slots_of(self, span: Span) -> list[int]:
        group_id, _, size, ratio, shard, _ = self._addressing
        block_ids = span.request.block_ids[group_id]
        entries = (
            None if (position + 1) % ratio else shard.local_index(position // ratio)
            for position in span.positions
        )
        return [-1 if i is None else block_ids[i // size] * size + i % size for i in entries]

    def view(self, num_tokens: int) -> DSAMetadata:
        """Return views of the buffers, for a step of `num_tokens` padded tokens on this rank."""
        block_table = self._block_table.tensor.view(-1, self._addressing.max_num_blocks)
        num_gathered = num_tokens * self._pcp_group.size
        num_dsa_cp = num_tokens // self._addressing.dsa_cp_group.size
        return DSAMetadata(
            self._slot_mapping.tensor[:num_gathered],
            self._pcp_group,
            self._local.view(num_tokens, block_table),
            self._gathered.view(num_gathered, block_table),
            self._dsa_cp.view(num_dsa_cp, block_table),
            self._positions.tensor[:num_dsa_cp],
        )

    def inputs(self) -> list[StepInput]:
        """Return the buffers that `fill` writes."""
        lookups = (
            buffer
            for lookup in (self._local, self._gathered, self._dsa_cp)
            for buffer in (lookup.table_rows, lookup.num_entries)
        )
        buffers = self._slot_mapping, self._positions, self._block_table, *lookups
        return list(buffers)
