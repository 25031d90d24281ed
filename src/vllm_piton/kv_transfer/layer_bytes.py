"""Reads and writes one layer's KV cache or SSM state, in a layout that no device changes.

An *entry* is what a layer caches for one token, or for several that it compresses together. On the
wire a layer is `[num_heads, num_entries, head_bytes]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.kv_transfer import PendingRead, StagedWrite, StateUpdate
from vllm_piton.errors import TransferError
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache, SSMStateShape
from vllm_piton.kv_transfer.messages import KVSlice
from vllm_piton.parallel.context.partition import KVShard


@dataclass(frozen=True)
class Layer:
    """One rank's share of one layer's cache, as KV transfer sees it."""

    # The index of its KV cache group.
    group: int
    # This rank's KV heads, numbered across all TP ranks.
    heads: range
    kv_cache: LayerKVCache
    # This rank's tokens, under context parallelism.
    shard: KVShard

    @property
    def fields(self) -> list[tuple[torch.dtype, int]]:
        """The dtype and the bytes per head of each field of an entry, such as K, V and scales."""
        raise NotImplementedError

    @property
    def head_bytes(self) -> int:
        """The bytes of one head of one entry."""
        return sum(size for _, size in self.fields)

    def has_entry(self, positions: np.ndarray, num_tokens: int) -> np.ndarray:
        """Return a mask of the `positions` that have an entry, in a prefix of `num_tokens`."""
        raise NotImplementedError

    def read(
        self, device: Device, block_ids: np.ndarray, positions: np.ndarray, heads: slice
    ) -> PendingRead:
        """Start reading `heads` at `positions`. A field is `[num_entries, num_heads, size]`."""
        raise NotImplementedError

    def stage(
        self,
        device: Device,
        block_ids: np.ndarray,
        positions: np.ndarray,
        heads: slice,
        fields: list[Tensor],
    ) -> StagedWrite:
        """Prepare to write `fields`, as `read` gives them, to `heads` at `positions`."""
        raise NotImplementedError

    def local_heads(self, part: KVSlice) -> slice:
        """Return where a KV slice's heads lie among this rank's, or raise TransferError."""
        if not part.heads or part.first_head not in self.heads or part.last_head not in self.heads:
            raise TransferError(f"this rank does not hold the KV heads of {part}")
        return slice(part.first_head - self.heads.start, part.last_head + 1 - self.heads.start)


@dataclass(frozen=True)
class AttentionLayer(Layer):
    """A paged attention layer (GQA, MLA or DSA), with an entry per `compress_ratio` tokens."""

    shape: KVBlockShape
    compress_ratio: int = 1

    @property
    def fields(self) -> list[tuple[torch.dtype, int]]:
        shape = self.shape
        dtype = shape.stored_dtype
        k_and_v = [(dtype, size * dtype.itemsize) for size in (shape.head_size, shape.head_size_v)]
        return [*k_and_v, (torch.float32, 8)] if shape.scaled_by == "token" else k_and_v

    def has_entry(self, positions: np.ndarray, num_tokens: int) -> np.ndarray:
        if self.compress_ratio == 1:
            return np.ones(len(positions), bool)
        return (positions + 1) % self.compress_ratio == 0

    def read(
        self, device: Device, block_ids: np.ndarray, positions: np.ndarray, heads: slice
    ) -> PendingRead:
        slot_mapping = self._slot_mapping(block_ids, positions)
        return device.kv_transfer.read_tokens(self.kv_cache, self.shape, slot_mapping, heads)

    def stage(
        self,
        device: Device,
        block_ids: np.ndarray,
        positions: np.ndarray,
        heads: slice,
        fields: list[Tensor],
    ) -> StagedWrite:
        slots = self._slot_mapping(block_ids, positions)
        return device.kv_transfer.stage_tokens(self.kv_cache, self.shape, slots, heads, fields)

    def _slot_mapping(self, block_ids: np.ndarray, positions: np.ndarray) -> Tensor:
        _, num_shards, interleave = self.shard
        block_size = self.shape.block_size
        entries = positions // self.compress_ratio
        if num_shards > 1:
            entries = entries // (num_shards * interleave) * interleave + entries % interleave
        blocks = block_ids[indices := entries // block_size]
        assert blocks.all(), "no token lies in the null block"
        return torch.from_numpy((blocks - indices) * block_size + entries)


@dataclass(frozen=True)
class SSMLayer(Layer):
    """A state-space layer, whose only entry is the SSM state after the last token.

    Each head carries the `conv_state` channels that it reads, so the TP sizes may differ.
    """

    shape: SSMStateShape
    block_size: int

    @property
    def fields(self) -> list[tuple[torch.dtype, int]]:
        shape, conv_size = self.shape, self._conv_indices.shape[1]
        sizes = (shape.dtype, shape.head_state_size), (shape.conv_dtype, conv_size)
        return [(dtype, count * dtype.itemsize) for dtype, count in sizes]

    def has_entry(self, positions: np.ndarray, num_tokens: int) -> np.ndarray:
        return positions == num_tokens - 1

    def read(
        self, device: Device, block_ids: np.ndarray, positions: np.ndarray, heads: slice
    ) -> PendingRead:
        pending = device.kv_transfer.read_states(self._views(block_ids, positions, heads))

        def result() -> Sequence[Tensor]:
            ssm_state, conv_state = pending()
            indices = self._conv_indices[heads]
            return [
                ssm_state.view(1, len(indices), self.shape.head_state_size),
                conv_state[indices][None],
            ]

        return result

    def stage(
        self,
        device: Device,
        block_ids: np.ndarray,
        positions: np.ndarray,
        heads: slice,
        fields: list[Tensor],
    ) -> StagedWrite:
        ssm_state, conv_state = self._views(block_ids, positions, heads)
        indices, mask = self._conv_indices[heads].flatten(), None
        conv_values = fields[1].new_zeros(len(conv_state))
        conv_values.index_put_((indices,), fields[1].flatten())
        if fields[1].shape[1] < self.shape.num_heads:
            mask = torch.zeros(len(conv_state), dtype=torch.bool).index_fill_(0, indices, True)
        return device.kv_transfer.stage_states(
            [
                StateUpdate(ssm_state, fields[0].flatten()),
                StateUpdate(conv_state, conv_values, mask),
            ]
        )

    def _views(self, block_ids: np.ndarray, positions: np.ndarray, heads: slice) -> list[Tensor]:
        """Return flat views of the `ssm_state` of `heads`, and of the whole `conv_state`."""
        block = int(block_ids[positions[0] // self.block_size])
        assert block, "no SSM state lies in the null block"
        head_size, conv_state = self.shape.head_state_size, self.kv_cache.conv_state
        return [
            self.kv_cache.ssm_state[block, heads.start * head_size : heads.stop * head_size],
            conv_state[block, : self.shape.state_bytes[1] // conv_state.itemsize],
        ]

    @cached_property
    def _conv_indices(self) -> Tensor:
        """Each head's indices into the flat `conv_state`, as `[num_heads, conv_size]`."""
        num_heads, sections = self.shape.num_heads, self.shape.conv_channels
        counts, state_len = [s.num_channels for s in sections], self.shape.conv_state_len
        indices = torch.arange(state_len * sum(counts)).view(state_len, sum(counts))
        by_head = (
            x.T.reshape(s.num_groups, -1).repeat_interleave(num_heads // s.num_groups, dim=0)
            for x, s in zip(indices.split(counts, dim=1) if counts else (), sections, strict=True)
        )
        return torch.cat([indices.new_empty(num_heads, 0), *by_head], dim=1)
