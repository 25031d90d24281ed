"""Copies between a rank's paged KV cache and KV chunks, whose format is the same on any device."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.batch.request import BlockIds
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.layer_bytes import Layer
from vllm_piton.kv_transfer.messages import KVChunk, KVSlice, RankInfo, Sharding
from vllm_piton.kv_transfer.wire import Bytes, Frame
from vllm_piton.parallel.context.partition import KVShard


def shard_mask(shard: Sharding, positions: np.ndarray) -> np.ndarray:
    """Return a mask of the token positions that a context-parallel shard holds."""
    rank, size, interleave = shard
    return positions // interleave % size == rank


def chunk_positions(chunk: KVChunk) -> np.ndarray:
    """Return the token positions that a KV chunk covers, in rising order."""
    positions = np.arange(chunk.part.start, chunk.part.stop)
    for shard in chunk.shards:
        positions = positions[shard_mask(shard, positions)]
    return positions


class RankKVCache(NamedTuple):
    """One rank's KV cache, read and written as KV chunks.

    Only the step thread may read or write it, since only that thread knows who owns a block.
    """

    device: Device
    # By their index in the whole model.
    layers: Mapping[int, Layer]
    shard: KVShard
    # The layers that context parallelism does not shard, on any server.
    unsharded_layers: frozenset[int] = frozenset()

    @property
    def rank_info(self) -> RankInfo:
        """The layers, KV heads and tokens that this rank holds, without an address."""
        heads = {index: (layer.heads[0], layer.heads[-1]) for index, layer in self.layers.items()}
        return RankInfo(self.shard, heads, unsharded_layers=self.unsharded_layers)

    def layer_of(self, part: KVSlice) -> Layer:
        """Return the layer of a KV slice. Raises TransferError if this rank does not hold it."""
        if part.layer not in self.layers:
            raise TransferError(f"this rank does not hold layer {part.layer}")
        return self.layers[part.layer]

    def entry_positions(self, chunk: KVChunk) -> np.ndarray:
        """Return the token positions of a KV chunk that have an entry in the KV cache."""
        positions = chunk_positions(chunk)
        return positions[self.layer_of(chunk.part).has_entry(positions, chunk.part.stop)]

    def read(self, part: KVSlice, block_ids: BlockIds, receiver_shard: Sharding) -> Frame:
        """Copy a KV slice out of the cache: the tokens that both this rank and the receiver hold.

        The frame has a `KVChunk` and its payload, `[num_heads, num_entries, head_bytes]`.
        """
        layer = self.layer_of(part)
        chunk = KVChunk(
            part,
            [layer.shard, KVShard() if part.layer in self.unsharded_layers else receiver_shard],
        )
        if not len(positions := self.entry_positions(chunk)):
            return Frame(chunk)
        data = self._read_bytes(layer, np.asarray(block_ids[layer.group]), positions)
        return Frame(chunk, data[layer.local_heads(part)].flatten().numpy().data)

    def write(self, chunk: KVChunk, payload: Bytes, block_ids: BlockIds, mask: np.ndarray) -> None:
        """Copy into the cache the entries of a KV chunk that `mask`, `[num_entries]`, selects."""
        layer, positions = self.layer_of(chunk.part), self.entry_positions(chunk)
        shape = len(chunk.part.heads), len(positions), layer.head_bytes
        if len(payload) != np.prod(shape):
            raise TransferError(f"a KV chunk of {len(payload)} bytes cannot have the shape {shape}")
        if not mask.any():
            return
        data = torch.from_numpy(np.frombuffer(payload, np.uint8).reshape(shape)[:, mask])
        location = np.asarray(block_ids[layer.group]), positions[mask]
        # A layer is written with all its heads, so those that the chunk lacks are read back first.
        if len(data) < len(layer.heads):
            received, data = data, self._read_bytes(layer, *location)
            data[layer.local_heads(chunk.part)] = received
        pieces = data.transpose(0, 1).split([size for _, size in layer.fields], dim=-1)
        fields = [_bitcast(dtype, x) for x, (dtype, _) in zip(pieces, layer.fields, strict=True)]
        layer.write(self.device, *location, fields)

    def _read_bytes(
        self, layer: Layer, block_ids: np.ndarray, positions: np.ndarray
    ) -> torch.Tensor:
        """Return uint8 `[num_heads, num_entries, head_bytes]`, with all of this rank's heads."""
        fields = layer.read(self.device, block_ids, positions)
        return torch.cat([_bitcast(torch.uint8, x).transpose(0, 1) for x in fields], dim=-1)


def _bitcast(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy of the bytes of `x`, viewed as `dtype`."""
    if not x.numel():
        return x.new_empty(x.shape, dtype=dtype)
    return x.new_empty(x.shape).copy_(x).view(dtype)
