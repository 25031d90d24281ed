"""Between one rank's pages and parcels, whose form depends on no device and no layout."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.cache.pages import LayerCache, PageShape
from vllm_piton.devices.device import Device
from vllm_piton.errors import TransferError
from vllm_piton.parallel.context.partition import Shard
from vllm_piton.transfer.messages import Holding, Parcel, Sharding, Slice
from vllm_piton.transfer.wire import Bytes, Frame

# For each cache group.
Blocks = Sequence[Sequence[int]]


class Layer(NamedTuple):
    group: int
    heads: range
    cache: LayerCache
    shape: PageShape

    @property
    def parts(self) -> list[tuple[torch.dtype, int]]:
        """The type and the bytes of a key, of a value, and of any scales."""
        shape = self.shape
        dtype = torch.int8 if shape.scaled_by else shape.dtype
        both = [(dtype, width * dtype.itemsize) for width in (shape.key_width, shape.value_width)]
        return [*both, (torch.float32, 8)] if shape.scaled_by == "token" else both

    @property
    def head_bytes(self) -> int:
        """Of one token."""
        return sum(size for _, size in self.parts)

    def own(self, part: Slice) -> slice:
        if not part.heads or part.first_head not in self.heads or part.last_head not in self.heads:
            raise TransferError(f"this rank lacks the key heads of {part}")
        return slice(part.first_head - self.heads.start, part.last_head + 1 - self.heads.start)


def holds(shard: Sharding, positions: np.ndarray) -> np.ndarray:
    rank, size, interleave = shard
    return positions // interleave % size == rank


def positions_of(parcel: Parcel) -> np.ndarray:
    positions = np.arange(parcel.part.start, parcel.part.stop)
    for shard in parcel.shards:
        positions = positions[holds(shard, positions)]
    return positions


class RankCache(NamedTuple):
    """For the thread that runs the steps, since only that knows whose a block is."""

    device: Device
    layers: Mapping[int, Layer]
    shard: Shard

    @property
    def holding(self) -> Holding:
        heads = {number: (own.heads[0], own.heads[-1]) for number, own in self.layers.items()}
        return Holding(self.shard, heads)

    def layer_of(self, part: Slice) -> Layer:
        if part.layer not in self.layers:
            raise TransferError(f"this rank lacks layer {part.layer}")
        return self.layers[part.layer]

    def read(self, part: Slice, blocks: Blocks, reader: Sharding) -> Frame:
        layer, parcel = self.layer_of(part), Parcel(part, [self.shard, reader])
        if not len(positions := positions_of(parcel)):
            return Frame(parcel)
        rows = self._rows(layer, self._slots(layer, blocks, positions))[layer.own(part)]
        return Frame(parcel, rows.flatten().numpy().data)

    def write(self, parcel: Parcel, payload: Bytes, blocks: Blocks, chosen: np.ndarray) -> None:
        """Only the `chosen` of its positions."""
        layer, positions = self.layer_of(parcel.part), positions_of(parcel)
        shape = len(parcel.part.heads), len(positions), layer.head_bytes
        if len(payload) != np.prod(shape):
            raise TransferError(f"a parcel of {len(payload)} bytes cannot hold {shape}")
        if not chosen.any():
            return
        rows = torch.from_numpy(np.frombuffer(payload, np.uint8).reshape(shape)[:, chosen])
        slots = self._slots(layer, blocks, positions[chosen])
        if len(rows) < len(layer.heads):
            given, rows = rows, self._rows(layer, slots)
            rows[layer.own(parcel.part)] = given
        pieces = rows.transpose(0, 1).split([size for _, size in layer.parts], dim=-1)
        parts = [
            piece.clone(memory_format=torch.contiguous_format).view(dtype)
            for piece, (dtype, _) in zip(pieces, layer.parts, strict=True)
        ]
        self.device.write_tokens(layer.cache, slots, parts)

    def _rows(self, layer: Layer, slots: torch.Tensor) -> torch.Tensor:
        """[heads, tokens, bytes]"""
        parts = self.device.read_tokens(layer.cache, layer.shape, slots)
        return torch.cat([x.contiguous().view(torch.uint8).transpose(0, 1) for x in parts], dim=-1)

    def _slots(self, layer: Layer, blocks: Blocks, positions: np.ndarray) -> torch.Tensor:
        (_, size, interleave), tokens = self.shard, layer.shape.block_size
        index = positions // (size * interleave) * interleave + positions % interleave
        own = np.asarray(blocks[layer.group])[index // tokens]
        assert own.all(), "no token lies in the null block"
        return torch.from_numpy(own * tokens + index % tokens)
