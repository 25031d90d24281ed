"""What a page holds. How it is laid out is the device's choice."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch


@dataclass(frozen=True)
class PageShape:
    """One block of one attention layer."""

    block_size: int
    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    # A latent page has the latents for its keys, and their rotary parts for its values.
    latent: bool = False
    # Whether it holds int8, and what has a scale of its own then.
    scaled_by: Literal["token", "channel"] | None = None


class Region(NamedTuple):
    """Where one layer's pages lie in the cache. Layers of different groups may share bytes."""

    offset: int
    block_stride: int
    shape: PageShape


class LayerCache(NamedTuple):
    """One layer's cache, as the operators take it.

    In each of its views of the backing memory, the first dimension is the block. The rest is known
    only to the device's kernels.
    """

    keys: torch.Tensor
    values: torch.Tensor
    token_scales: torch.Tensor | None = None
    # From the checkpoint, and so no view.
    channel_scales: torch.Tensor | None = None

    @property
    def views(self) -> list[torch.Tensor]:
        return [view for view in (self.keys, self.values, self.token_scales) if view is not None]
