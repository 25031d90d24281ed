"""What a page holds. How it is laid out is the device's choice."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch


@dataclass(frozen=True)
class KVBlockShape:
    """One block of one attention layer."""

    block_size: int
    num_heads: int
    head_size: int
    head_size_v: int
    dtype: torch.dtype
    # A latent page has the latents for its keys, and their rotary parts for its values.
    is_mla: bool = False
    # Whether it holds int8, and what has a scale of its own then.
    scaled_by: Literal["token", "channel"] | None = None
    # Whether it is for the operators of `ops.sparse`. It then has one head, and perhaps no values.
    is_dsa: bool = False


class ConvChannels(NamedTuple):
    """Some of a convolution's, which fall into equal groups for the heads."""

    num_channels: int
    num_groups: int


@dataclass(frozen=True)
class SSMStateShape:
    """One block of a state-space layer: its recurrent state, and its convolution's latest rows."""

    num_heads: int
    head_state_size: int
    dtype: torch.dtype
    conv_state_len: int
    conv_channels: tuple[ConvChannels, ...]
    conv_dtype: torch.dtype

    @property
    def state_bytes(self) -> tuple[int, int]:
        """In bytes. A `LayerCache` has the first for its keys, and the second for its values."""
        recent = self.conv_state_len * sum(each.num_channels for each in self.conv_channels)
        return (
            self.num_heads * self.head_state_size * self.dtype.itemsize,
            recent * self.conv_dtype.itemsize,
        )


CacheShape = KVBlockShape | SSMStateShape


class LayerRegion(NamedTuple):
    """Where one layer's pages lie in the cache. Layers of different groups may share bytes."""

    offset: int
    block_stride: int
    shape: CacheShape


class LayerKVCache(NamedTuple):
    """One layer's cache, as the operators take it.

    In each of its views of the backing memory, the first dimension is the page. The rest is known
    only to the device's kernels.
    """

    keys: torch.Tensor
    values: torch.Tensor
    token_scales: torch.Tensor | None = None
    # From the checkpoint, and so no view.
    channel_scales: torch.Tensor | None = None

    @property
    def dsa_args(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """As `ops.sparse` takes it."""
        return self.keys, self.values if self.values.shape[-1] else None, self.token_scales

    @property
    def views(self) -> list[torch.Tensor]:
        return [view for view in (self.keys, self.values, self.token_scales) if view is not None]
