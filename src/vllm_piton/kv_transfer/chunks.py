"""Copies between a rank's paged KV cache and KV chunks, whose format is the same on any device."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.batch.request import BlockIds
from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.kv_transfer import StagedWrite
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.layer_bytes import Layer
from vllm_piton.kv_transfer.messages import KVChunk, KVSlice, Message, RankInfo, Sharding
from vllm_piton.kv_transfer.wire import Bytes
from vllm_piton.parallel.context.partition import KVShard


def shard_mask(shard: Sharding, positions: np.ndarray) -> np.ndarray:
    """Return a mask of the token positions that a context-parallel shard holds."""
    rank, size, interleave = shard
    if size == 1:
        return np.full(len(positions), rank == 0)
    return positions // interleave % size == rank


def chunk_positions(chunk: KVChunk) -> np.ndarray:
    """Return the token positions that a KV chunk covers, in rising order."""
    positions = np.arange(chunk.part.start, chunk.part.stop)
    for shard in chunk.shards:
        positions = positions[shard_mask(shard, positions)]
    return positions


class PendingFrame(NamedTuple):
    """A frame whose payload may still be on its way from the device."""

    message: Message
    num_bytes: int = 0
    # Waits for the payload, and packs it.
    payload: Callable[[], Bytes] = bytes


class RankKVCache(NamedTuple):
    """One rank's KV cache, read and written as KV chunks.

    Only the step thread may launch a read or a write, since only it knows who owns a block.
    """

    device: Device
    # By their index in the whole model.
    layers: Mapping[int, Layer]
    shard: KVShard
    # The layers that context parallelism does not shard, on any server.
    unsharded_layers: frozenset[int] = frozenset()
    # A payload is `[num_heads, num_entries, head_bytes]`, or with this `[num_entries, num_heads,
    # head_bytes]`. A store entry then has all of this rank's KV heads, and so needs its TP size.
    joins_heads: bool = False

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

    def read(self, part: KVSlice, block_ids: BlockIds, receiver_shard: Sharding) -> PendingFrame:
        """Start reading a KV slice: the tokens that both this rank and the receiver hold."""
        layer = self.layer_of(part)
        chunk = KVChunk(
            part,
            [layer.shard, KVShard() if part.layer in self.unsharded_layers else receiver_shard],
        )
        if not len(positions := self.entry_positions(chunk)):
            return PendingFrame(chunk)
        heads = layer.local_heads(part)
        fields = layer.read(self.device, np.asarray(block_ids[layer.group]), positions, heads)
        num_bytes = len(part.heads) * len(positions) * layer.head_bytes

        def payload() -> Bytes:
            results = fields()
            if self.joins_heads and _lie_side_by_side(results, layer.head_bytes):
                flat = results[0].as_strided([num_bytes // results[0].itemsize], [1])
                return flat.view(torch.uint8).numpy().data
            pieces = [_bitcast(torch.uint8, field).numpy() for field in results]
            data = np.empty(num_bytes, np.uint8)
            np.concatenate(pieces, axis=-1, out=self._by_entry(data, part, layer))
            return data.data

        return PendingFrame(chunk, num_bytes, payload)

    def stage(
        self, chunk: KVChunk, payload: Bytes, block_ids: BlockIds, mask: np.ndarray
    ) -> StagedWrite | None:
        """Unpack the entries of a KV chunk that `mask`, `[num_entries]`, selects, if there are any.

        The KV cache is untouched until the result is called.
        """
        layer, positions = self.layer_of(chunk.part), self.entry_positions(chunk)
        shape = len(chunk.part.heads), len(positions), layer.head_bytes
        if len(payload) != math.prod(shape):
            raise TransferError(f"a KV chunk of {len(payload)} bytes cannot have the shape {shape}")
        if not mask.any():
            return None
        entries = self._by_entry(np.frombuffer(payload, np.uint8), chunk.part, layer)
        # torch takes only writable arrays, and a selection is a writable copy.
        is_whole = entries.flags.writeable and mask.all()
        data = torch.from_numpy(entries if is_whole else entries[mask])
        pieces = data.split([size for _, size in layer.fields], dim=-1)
        fields = [_bitcast(dtype, x) for x, (dtype, _) in zip(pieces, layer.fields, strict=True)]
        location = np.asarray(block_ids[layer.group]), positions[mask]
        return layer.stage(self.device, *location, layer.local_heads(chunk.part), fields)

    def _by_entry(self, payload: np.ndarray, part: KVSlice, layer: Layer) -> np.ndarray:
        """View a payload as `[num_entries, num_heads, head_bytes]`."""
        if self.joins_heads:
            return payload.reshape(-1, len(part.heads), layer.head_bytes)
        return payload.reshape(len(part.heads), -1, layer.head_bytes).swapaxes(0, 1)


def _lie_side_by_side(fields: Sequence[torch.Tensor], head_bytes: int) -> bool:
    """Return whether `fields` are the slices, along its last dimension, of one dense tensor."""
    address = fields[0].data_ptr()
    for field in fields:
        strides = [stride * field.itemsize for stride in field.stride()]
        dense = [field.shape[1] * head_bytes, head_bytes, field.itemsize]
        if (field.data_ptr(), strides) != (address, dense):
            return False
        address += field.shape[2] * field.itemsize
    return True


def _bitcast(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    """Return the bytes of `x` as `dtype`, without a copy where they are dense and aligned."""
    if not x.numel():
        return x.new_empty(x.shape, dtype=dtype)
    offsets = x.data_ptr(), *(n * x.itemsize for n in (x.storage_offset(), *x.stride()[:-1]))
    if x.stride(-1) != 1 or any(offset % dtype.itemsize for offset in offsets):
        x = x.new_empty(x.shape).copy_(x)
    return x.view(dtype)
