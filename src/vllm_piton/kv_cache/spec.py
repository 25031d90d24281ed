"""What one block of a layer's KV cache or SSM state holds. The device chooses the layout."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch


@dataclass(frozen=True)
class KVBlockShape:
    """The shape of one KV cache block of one attention layer, on one rank."""

    block_size: int
    # KV heads.
    num_heads: int
    head_size: int
    head_size_v: int
    dtype: torch.dtype
    # An MLA block holds the compressed KV (`kv_c`) as its keys, and `k_pe` as its values.
    is_mla: bool = False
    # For an 8-bit KV cache, what has its own scale. None for a KV cache in `dtype`.
    scaled_by: Literal["token", "channel"] | None = None
    # True for the operators of `ops/dsa.py`. There is then one head, and `head_size_v` may be 0.
    is_dsa: bool = False
    # Whether an 8-bit KV cache holds FP8 (E4M3) and not int8. It is then scaled by token.
    is_fp8: bool = False

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype of the keys' and values' tensors. FP8 is held as its bits, in uint8."""
        return torch.uint8 if self.is_fp8 else torch.int8 if self.scaled_by else self.dtype


class ConvChannels(NamedTuple):
    """One section of a causal convolution's channels, such as its queries, keys or values."""

    num_channels: int
    # The section divides evenly into this many heads, or groups of heads.
    num_groups: int


@dataclass(frozen=True)
class SSMStateShape:
    """The shape of one block of an SSM layer on one rank: an `ssm_state` and a `conv_state`."""

    # The `ssm_state` is [num_heads, head_state_size] in `dtype`.
    num_heads: int
    head_state_size: int
    dtype: torch.dtype
    # The `conv_state` is the convolution's last inputs: [conv_state_len, all channels].
    conv_state_len: int
    conv_channels: tuple[ConvChannels, ...]
    conv_dtype: torch.dtype

    @property
    def state_bytes(self) -> tuple[int, int]:
        """The sizes in bytes of the `ssm_state` and of the `conv_state`."""
        conv_numel = self.conv_state_len * sum(part.num_channels for part in self.conv_channels)
        return (
            self.num_heads * self.head_state_size * self.dtype.itemsize,
            conv_numel * self.conv_dtype.itemsize,
        )


CacheShape = KVBlockShape | SSMStateShape


class LayerRegion(NamedTuple):
    """Where one layer's blocks lie in the KV cache allocation, in bytes.

    The regions of layers in different KV cache groups may overlap.
    """

    offset: int
    block_stride: int
    shape: CacheShape


class LayerKVCache(NamedTuple):
    """One layer's views of the KV cache, in the order that the operators take them.

    The first dimension of each view is the (kernel) block. Only the device's kernels know the rest.
    An SSM layer has two views as well, and reads them as `ssm_state` and `conv_state`.
    """

    keys: torch.Tensor
    values: torch.Tensor
    # Of an 8-bit KV cache with a scale for each token and head.
    token_scales: torch.Tensor | None = None
    # Of an int8 KV cache with static scales. They come from the checkpoint, and are not a view.
    channel_scales: torch.Tensor | None = None

    @property
    def ssm_state(self) -> torch.Tensor:
        """An SSM layer's recurrent state [num_blocks, size], in the place of the keys."""
        return self.keys

    @property
    def conv_state(self) -> torch.Tensor:
        """An SSM layer's convolution state [num_blocks, size], in the place of the values."""
        return self.values

    @property
    def dsa_args(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """The keys, the values (None if empty) and the token scales, as `ops/dsa.py` takes them."""
        return self.keys, self.values if self.values.shape[-1] else None, self.token_scales

    @property
    def views(self) -> list[torch.Tensor]:
        """The tensors that lie in the KV cache allocation."""
        return [view for view in (self.keys, self.values, self.token_scales) if view is not None]
