"""Builds a step's model inputs: token ids, positions, slot mappings and block tables.

The buffers keep their addresses, so that a captured graph can read them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.batch.step import Span, Step
from vllm_piton.devices.interface.drafting import DecodeInputs, KVCacheSlots


class BlockTableShape(NamedTuple):
    """The geometry of one KV cache group's block table, counted in kernel blocks."""

    block_size: int
    max_num_blocks: int  # Per request.
    # A device may split each of the scheduler's blocks into several kernel blocks.
    kernel_blocks_per_block: int = 1

    def kernel_block_ids(self, block_ids: Sequence[int]) -> Sequence[int]:
        """Return the ids of the kernel blocks that make up the scheduler's `block_ids`."""
        if self.kernel_blocks_per_block == 1:
            return block_ids
        return [
            block_id * self.kernel_blocks_per_block + part
            for block_id in block_ids
            for part in range(self.kernel_blocks_per_block)
        ]


class BufferLimits(NamedTuple):
    """The largest step that a rank's input buffers must hold, and the device that they are on."""

    max_num_tokens: int
    max_num_reqs: int
    device: torch.device
    # In a step of at most this many tokens, each padding token is a request of its own. The step
    # then still looks like pure decode, which a device's captured graph may require.
    max_num_decode_tokens: int = 0
    # Whether to build `ModelInputs.routing_positions`.
    has_routing_positions: bool = False


class PagedLookup(NamedTuple):
    """What paged attention needs to find each request's queries and cached keys.

    The tensors are whole buffers, and only the entries of the step's requests are valid.
    """

    query_start_loc: torch.Tensor  # [num_reqs + 1], on the host.
    seq_lens: torch.Tensor  # [num_reqs], on the host.
    block_table: torch.Tensor  # [num_reqs, max_num_blocks]


class PagedAttentionInputs(NamedTuple):
    """The attention metadata of one KV cache group: where a step writes and reads KV."""

    slot_mapping: torch.Tensor  # [num_tokens], with -1 for padding.
    lookup: PagedLookup


class ModelInputs(NamedTuple):
    """Views of the input buffers for one forward pass."""

    token_ids: torch.Tensor  # [num_tokens]
    positions: torch.Tensor  # [num_tokens]
    # The attention metadata of each KV cache group.
    groups: Mapping[int, object]
    # [num_tokens, 1]: each token's position, or -1 for padding. MoE layers read it under EP.
    routing_positions: torch.Tensor | None


def dummy_requests(
    num_tokens: int, num_padded_tokens: int, max_num_decode_tokens: int
) -> tuple[range, int]:
    """Return the first token of each request that pads a step, and their sequence length.

    In a step of decode size, each padding token is a request that reads the null block. In a larger
    step they form one request without keys, which attention skips.
    """
    is_decode_size = num_padded_tokens <= max(max_num_decode_tokens, num_tokens + 1)
    stride = 1 if is_decode_size else num_padded_tokens
    return range(num_tokens, num_padded_tokens, stride), int(is_decode_size)


def _slots(spans: Sequence[Span], tables: Sequence[Sequence[int]], block_size: int) -> list[int]:
    """Return the KV cache slot of each token, from the block ids of each span's request."""
    slots: list[int] = []
    for (_, _, position, tokens, _), block_ids in zip(spans, tables, strict=True):
        if len(tokens) == 1:
            slots.append(block_ids[position // block_size] * block_size + position % block_size)
            continue
        end = position + len(tokens)
        while position < end:
            index, offset = divmod(position, block_size)
            first, count = block_ids[index] * block_size + offset, block_size - offset
            slots += range(first, first + min(count, end - position))
            position += count
    return slots


class InputBuffers:
    """Owns the model's input tensors. Each `fill` writes everything that its step reads."""

    def __init__(self, groups: Mapping[int, BlockTableShape], limits: BufferLimits) -> None:
        """Allocate the buffers. `groups` has the block table shape of each KV cache group."""
        max_num_tokens, max_num_reqs, device, max_num_decode_tokens, has_routing_positions = limits
        self._groups, self._max_num_decode_tokens = groups, max_num_decode_tokens
        # Padding adds dummy requests.
        max_num_reqs += max(max_num_decode_tokens, 1)
        self._routing_positions = (
            StagingBuffer("q", max_num_tokens, device) if has_routing_positions else None
        )
        self._token_ids = StagingBuffer("q", max_num_tokens, device)
        self._positions = StagingBuffer("q", max_num_tokens, device)
        # Attention takes these two on the host.
        self._query_start_loc = StagingBuffer("i", max_num_reqs + 1)
        self._seq_lens = StagingBuffer("i", max_num_reqs)
        self._slot_mappings = {
            group: StagingBuffer("q", max_num_tokens, device) for group in groups
        }
        self._block_tables = {
            group: StagingBuffer("i", max_num_reqs * shape.max_num_blocks, device)
            for group, shape in groups.items()
        }
        self._per_token = [
            self._token_ids,
            self._positions,
            *self._slot_mappings.values(),
            *filter(None, [self._routing_positions]),
        ]

    def fill(self, step: Step, num_tokens: int) -> Sequence[int]:
        """Write the step's inputs, padded to `num_tokens`. Return each token's index in the output.

        Padding tokens write no KV.
        """
        spans, num_padding = step.spans, num_tokens - step.num_tokens
        dummy_starts, dummy_len = dummy_requests(
            step.num_tokens, num_tokens, self._max_num_decode_tokens
        )
        requests = [span.request for span in spans]
        token_ids, positions, seq_lens = list[int](), list[int](), list[int]()
        for _, _, start, tokens, _ in spans:
            token_ids += tokens
            positions += range(start, start + len(tokens))
            seq_lens.append(start + len(tokens))
        self._token_ids.write(token_ids + [0] * num_padding)
        self._positions.write(positions + [0] * num_padding)
        self._query_start_loc.write(
            [span.first_index for span in spans] + [*dummy_starts, num_tokens]
        )
        self._seq_lens.write(seq_lens + [dummy_len] * len(dummy_starts))
        if self._routing_positions:
            self._routing_positions.write(positions + [-1] * num_padding)
        for group, shape in self._groups.items():
            # A kernel block is a part of the scheduler's block, so both give a token the same slot.
            size = shape.block_size * shape.kernel_blocks_per_block
            rows: list[Sequence[int]] = [request.block_ids[group] for request in requests]
            slots = _slots(spans, rows, size)
            self._slot_mappings[group].write(slots + [-1] * num_padding)
            if shape.kernel_blocks_per_block > 1:
                rows = [shape.kernel_block_ids(block_ids) for block_ids in rows]
            rows += [[0]] * len(dummy_starts)
            self._block_tables[group].write_rows(rows, shape.max_num_blocks)
        return range(num_tokens)

    def fill_dummy(self, num_tokens: int) -> None:
        """Write one dummy request of `num_tokens`, which reads the null block and writes no KV."""
        self._token_ids.write([0] * num_tokens)
        self._positions.write([0] * num_tokens)
        self._query_start_loc.write([0, num_tokens])
        self._seq_lens.write([num_tokens])
        if self._routing_positions:
            self._routing_positions.write([-1] * num_tokens)
        for group, shape in self._groups.items():
            self._slot_mappings[group].write([-1] * num_tokens)
            self._block_tables[group].write([0] * shape.max_num_blocks)

    def view(self, num_tokens: int) -> ModelInputs:
        """Return views of the buffers for a forward pass on `num_tokens`. Nothing is copied."""
        shared = self._query_start_loc.tensor, self._seq_lens.tensor
        groups = {
            group: PagedAttentionInputs(
                self._slot_mappings[group].tensor[:num_tokens],
                PagedLookup(
                    *shared, self._block_tables[group].tensor.view(-1, shape.max_num_blocks)
                ),
            )
            for group, shape in self._groups.items()
        }
        routing_positions = (
            self._routing_positions.tensor[:num_tokens, None] if self._routing_positions else None
        )
        return ModelInputs(
            self._token_ids.tensor[:num_tokens],
            self._positions.tensor[:num_tokens],
            groups,
            routing_positions,
        )

    def for_decode(self, num_reqs: int, other_positions: Sequence[torch.Tensor]) -> DecodeInputs:
        """Return the buffers that change when each of `num_reqs` requests gets one more token."""
        inputs: Any = self.view(num_reqs)
        groups = [
            KVCacheSlots(
                x.slot_mapping, x.lookup.block_table[:num_reqs], self._groups[i].block_size
            )
            for i, x in inputs.groups.items()
        ]
        positions = inputs.positions, *other_positions
        return DecodeInputs(inputs.token_ids, self._seq_lens.tensor[:num_reqs], positions, groups)

    @property
    def token_ids(self) -> torch.Tensor:
        """The whole buffer of token ids."""
        return self._token_ids.tensor

    def inputs(self) -> list[StepInput]:
        """Return every buffer, to be uploaded, and for graph capture to treat as an input."""
        lengths = self._query_start_loc, self._seq_lens
        return [*self._per_token, *lengths, *self._block_tables.values()]
