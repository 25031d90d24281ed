"""One layer's cache as plain rows of bytes [heads, entries, bytes], the same on every device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import TransferError
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache, SSMStateShape
from vllm_piton.kv_transfer.messages import KVSlice
from vllm_piton.parallel.context.partition import KVShard


@dataclass(frozen=True)
class Layer:
    group: int
    heads: range
    cache: LayerKVCache
    # Which tokens this rank has.
    shard: KVShard

    @property
    def parts(self) -> list[tuple[torch.dtype, int]]:
        """The type and the bytes of each part of an entry."""
        raise NotImplementedError

    @property
    def head_bytes(self) -> int:
        """Of one entry."""
        return sum(size for _, size in self.parts)

    def has_entry(self, positions: np.ndarray, stop: int) -> np.ndarray:
        """Which of these tokens, of the first `stop`, stand for one."""
        raise NotImplementedError

    def read(self, device: Device, blocks: np.ndarray, positions: np.ndarray) -> list[Tensor]:
        """Each part as [entries, heads, width]."""
        raise NotImplementedError

    def write(
        self, device: Device, blocks: np.ndarray, positions: np.ndarray, parts: list[Tensor]
    ) -> None:
        raise NotImplementedError

    def own(self, part: KVSlice) -> slice:
        if not part.heads or part.first_head not in self.heads or part.last_head not in self.heads:
            raise TransferError(f"this rank lacks the key heads of {part}")
        return slice(part.first_head - self.heads.start, part.last_head + 1 - self.heads.start)


@dataclass(frozen=True)
class AttentionLayer(Layer):
    shape: KVBlockShape
    # The tokens that make one entry.
    ratio: int = 1

    @property
    def parts(self) -> list[tuple[torch.dtype, int]]:
        shape = self.shape
        dtype = torch.int8 if shape.scaled_by else shape.dtype
        both = [(dtype, width * dtype.itemsize) for width in (shape.head_size, shape.head_size_v)]
        return [*both, (torch.float32, 8)] if shape.scaled_by == "token" else both

    def has_entry(self, positions: np.ndarray, stop: int) -> np.ndarray:
        return (positions + 1) % self.ratio == 0

    def read(self, device: Device, blocks: np.ndarray, positions: np.ndarray) -> list[Tensor]:
        return device.kv_transfer.read_tokens(
            self.cache, self.shape, self._slots(blocks, positions)
        )

    def write(
        self, device: Device, blocks: np.ndarray, positions: np.ndarray, parts: list[Tensor]
    ) -> None:
        device.kv_transfer.write_tokens(
            self.cache, self.shape, self._slots(blocks, positions), parts
        )

    def _slots(self, blocks: np.ndarray, positions: np.ndarray) -> Tensor:
        _, size, interleave = self.shard
        entries = self.shape.block_size
        at = positions // self.ratio
        index = at // (size * interleave) * interleave + at % interleave
        own = blocks[index // entries]
        assert own.all(), "no token lies in the null block"
        return torch.from_numpy(own * entries + index % entries)


@dataclass(frozen=True)
class SSMLayer(Layer):
    """Its one entry is the state after the last token. Each head has the channels that it reads."""

    shape: SSMStateShape
    block_size: int

    @property
    def parts(self) -> list[tuple[torch.dtype, int]]:
        shape, recent = self.shape, self._recent_of_heads().shape[1]
        sizes = (shape.dtype, shape.head_state_size), (shape.conv_dtype, recent)
        return [(dtype, count * dtype.itemsize) for dtype, count in sizes]

    def has_entry(self, positions: np.ndarray, stop: int) -> np.ndarray:
        return positions == stop - 1

    def read(self, device: Device, blocks: np.ndarray, positions: np.ndarray) -> list[Tensor]:
        state, recent = (view.cpu() for view in self._views(blocks, positions))
        return [
            state.view(1, self.shape.num_heads, self.shape.head_state_size),
            recent[self._recent_of_heads()][None],
        ]

    def write(
        self, device: Device, blocks: np.ndarray, positions: np.ndarray, parts: list[Tensor]
    ) -> None:
        state, recent = self._views(blocks, positions)
        state.copy_(parts[0].flatten())
        places = self._recent_of_heads().flatten()
        recent.copy_(parts[1].new_empty(len(recent)).index_put_((places,), parts[1].flatten()))

    def _views(self, blocks: np.ndarray, positions: np.ndarray) -> list[Tensor]:
        block = int(blocks[positions[0] // self.block_size])
        assert block, "no state lies in the null block"
        both = zip((self.cache.keys, self.cache.values), self.shape.state_bytes, strict=True)
        return [view[block, : size // view.itemsize] for view, size in both]

    def _recent_of_heads(self) -> Tensor:
        """For each head, its elements of the convolution's rows."""
        heads, counts = (
            self.shape.num_heads,
            [each.num_channels for each in self.shape.conv_channels],
        )
        every = torch.arange(self.shape.conv_state_len * sum(counts)).view(
            self.shape.conv_state_len, sum(counts)
        )
        own = (
            part.T.reshape(each.num_groups, -1).repeat_interleave(heads // each.num_groups, dim=0)
            for part, each in zip(
                every.split(counts, dim=1) if counts else (), self.shape.conv_channels, strict=True
            )
        )
        return torch.cat([every.new_empty(heads, 0), *own], dim=1)
