"""The tensors that the model reads, in buffers that never move."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch

from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.batch.step import Step


class BlockTableShape(NamedTuple):
    block_size: int
    max_num_blocks: int  # Of one request.
    # How many of these make one of the scheduler's blocks.
    kernel_blocks_per_block: int = 1

    def kernel_block_ids(self, given: Sequence[int]) -> Sequence[int]:
        if self.kernel_blocks_per_block == 1:
            return given
        return [
            block * self.kernel_blocks_per_block + page
            for block in given
            for page in range(self.kernel_blocks_per_block)
        ]


class BufferLimits(NamedTuple):
    """What a rank's buffers are made for."""

    max_num_tokens: int
    max_num_reqs: int
    device: torch.device
    # Up to so many rows, padding looks like decoding, so that a device's graph holds.
    max_num_decode_tokens: int = 0
    has_routing_positions: bool = False


class PagedLookup(NamedTuple):
    """How the attention operators find each row's keys."""

    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor


class PagedAttentionInputs(NamedTuple):
    """What attention needs to find a step's rows in one cache group."""

    slot_mapping: torch.Tensor
    lookup: PagedLookup


class ModelInputs(NamedTuple):
    token_ids: torch.Tensor
    positions: torch.Tensor
    # For the attention layers of each cache group.
    groups: Mapping[int, object]
    # [rows, 1]: each row's position, or -1 for padding.
    routing_positions: torch.Tensor | None


class InputBuffers:
    """Holds nothing from one step to the next: each `fill` writes all that its step reads."""

    def __init__(self, groups: Mapping[int, BlockTableShape], limits: BufferLimits) -> None:
        max_rows, max_requests, device, decoding_rows, keyed = limits
        self._groups, self._decoding_rows = groups, decoding_rows
        self._block_size = min((group.block_size for group in groups.values()), default=max_rows)
        max_requests += max(decoding_rows, -(-max_rows // self._block_size))
        self._keys = StagingBuffer("q", max_rows, device) if keyed else None
        self._token_ids = StagingBuffer("q", max_rows, device)
        self._positions = StagingBuffer("q", max_rows, device)
        # Attention takes these two on the host.
        self._query_starts = StagingBuffer("i", max_requests + 1)
        self._seq_lens = StagingBuffer("i", max_requests)
        self._slots = {group: StagingBuffer("q", max_rows, device) for group in groups}
        self._tables = {
            group: StagingBuffer("i", max_requests * shape.max_num_blocks, device)
            for group, shape in groups.items()
        }
        self._by_row = [
            self._token_ids,
            self._positions,
            *self._slots.values(),
            *filter(None, [self._keys]),
        ]

    def fill(self, step: Step, num_tokens: int) -> Sequence[int]:
        """Returns where each row of the step lies in the model's result.

        The rows beyond the step's are requests that read the null block and write to none.
        """
        spans, padding = step.spans, num_tokens - step.num_tokens
        length = 1 if num_tokens <= self._decoding_rows else self._block_size
        idle = range(step.num_tokens, num_tokens, length)
        positions = [span.positions for span in spans]
        self._token_ids.write(chain(*(span.tokens for span in spans), [0] * padding))
        self._positions.write(chain(*positions, [0] * padding))
        self._query_starts.write([*(s.first_index for s in spans), *idle, num_tokens])
        self._seq_lens.write(
            [own.stop for own in positions] + [min(length, num_tokens - i) for i in idle]
        )
        if self._keys:
            self._keys.write(chain(*positions, [-1] * padding))
        for group, shape in self._groups.items():
            size, max_blocks, _ = shape
            slots: list[int] = []
            for index, (span, own) in enumerate(zip(spans, positions, strict=True)):
                blocks = shape.kernel_block_ids(span.request.block_ids[group])
                self._tables[group].write(blocks, offset=index * max_blocks)
                slots += (blocks[position // size] * size + position % size for position in own)
            for index in range(len(spans), len(spans) + len(idle)):
                self._tables[group].write([0], offset=index * max_blocks)
            self._slots[group].write(slots + [-1] * padding)
        self._send(num_tokens, len(spans) + len(idle))
        return range(num_tokens)

    def fill_dummy(self, num_tokens: int) -> None:
        """One request of a few rows, which reads the null block and writes to none."""
        self._token_ids.write([0] * num_tokens)
        self._positions.write([0] * num_tokens)
        self._query_starts.write([0, num_tokens])
        self._seq_lens.write([num_tokens])
        if self._keys:
            self._keys.write([-1] * num_tokens)
        for group, shape in self._groups.items():
            self._slots[group].write([-1] * num_tokens)
            self._tables[group].write([0] * shape.max_num_blocks)
        self._send(num_tokens, 1)

    def _send(self, rows: int, requests: int) -> None:
        for column in self._by_row:
            column.copy_to_device(rows)
        for group, shape in self._groups.items():
            self._tables[group].copy_to_device(requests * shape.max_num_blocks)

    def view(self, num_tokens: int) -> ModelInputs:
        shared = self._query_starts.tensor, self._seq_lens.tensor
        groups = {
            group: PagedAttentionInputs(
                self._slots[group].tensor[:num_tokens],
                PagedLookup(*shared, self._tables[group].tensor.view(-1, shape.max_num_blocks)),
            )
            for group, shape in self._groups.items()
        }
        keys = self._keys.tensor[:num_tokens, None] if self._keys else None
        return ModelInputs(
            self._token_ids.tensor[:num_tokens], self._positions.tensor[:num_tokens], groups, keys
        )

    def tensors(self) -> list[torch.Tensor]:
        columns = *self._by_row, self._query_starts, self._seq_lens, *self._tables.values()
        return [column.tensor for column in columns]
