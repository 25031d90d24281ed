"""Between one rank's pages and parcels, whose form depends on no device and no layout."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.batch.request import BlockIds
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.layer_bytes import Layer
from vllm_piton.kv_transfer.messages import KVSlice, Parcel, RankInfo, Sharding
from vllm_piton.kv_transfer.wire import Bytes, Frame
from vllm_piton.parallel.context.partition import KVShard


def holds(shard: Sharding, positions: np.ndarray) -> np.ndarray:
    rank, size, interleave = shard
    return positions // interleave % size == rank


def positions_of(parcel: Parcel) -> np.ndarray:
    positions = np.arange(parcel.part.start, parcel.part.stop)
    for shard in parcel.shards:
        positions = positions[holds(shard, positions)]
    return positions


class RankKVCache(NamedTuple):
    """For the thread that runs the steps, since only that knows whose a block is."""

    device: Device
    layers: Mapping[int, Layer]
    shard: KVShard
    # The layers that are not sharded, on any server.
    whole: frozenset[int] = frozenset()

    @property
    def rank_info(self) -> RankInfo:
        heads = {number: (own.heads[0], own.heads[-1]) for number, own in self.layers.items()}
        return RankInfo(self.shard, heads, whole=self.whole)

    def layer_of(self, part: KVSlice) -> Layer:
        if part.layer not in self.layers:
            raise TransferError(f"this rank lacks layer {part.layer}")
        return self.layers[part.layer]

    def entries_in(self, parcel: Parcel) -> np.ndarray:
        positions = positions_of(parcel)
        return positions[self.layer_of(parcel.part).has_entry(positions, parcel.part.stop)]

    def read(self, part: KVSlice, blocks: BlockIds, reader: Sharding) -> Frame:
        layer = self.layer_of(part)
        parcel = Parcel(part, [layer.shard, KVShard() if part.layer in self.whole else reader])
        if not len(positions := self.entries_in(parcel)):
            return Frame(parcel)
        rows = self._rows(layer, np.asarray(blocks[layer.group]), positions)[layer.own(part)]
        return Frame(parcel, rows.flatten().numpy().data)

    def write(self, parcel: Parcel, payload: Bytes, blocks: BlockIds, chosen: np.ndarray) -> None:
        """Only the `chosen` of its entries."""
        layer, positions = self.layer_of(parcel.part), self.entries_in(parcel)
        shape = len(parcel.part.heads), len(positions), layer.head_bytes
        if len(payload) != np.prod(shape):
            raise TransferError(f"a parcel of {len(payload)} bytes cannot hold {shape}")
        if not chosen.any():
            return
        rows = torch.from_numpy(np.frombuffer(payload, np.uint8).reshape(shape)[:, chosen])
        where = np.asarray(blocks[layer.group]), positions[chosen]
        if len(rows) < len(layer.heads):
            given, rows = rows, self._rows(layer, *where)
            rows[layer.own(parcel.part)] = given
        pieces = rows.transpose(0, 1).split([size for _, size in layer.parts], dim=-1)
        parts = [_as(dtype, piece) for piece, (dtype, _) in zip(pieces, layer.parts, strict=True)]
        layer.write(self.device, *where, parts)

    def _rows(self, layer: Layer, blocks: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        parts = layer.read(self.device, blocks, positions)
        return torch.cat([_as(torch.uint8, x).transpose(0, 1) for x in parts], dim=-1)


def _as(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    """The same bytes."""
    if not x.numel():
        return x.new_empty(x.shape, dtype=dtype)
    return x.new_empty(x.shape).copy_(x).view(dtype)
