"""What a page holds. How it is laid out is the device's choice."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class PageShape:
    """One block of one attention layer."""

    block_size: int
    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype


class LayerCache(NamedTuple):
    """One layer's views of the backing allocation.

    In each, the first dimension is the block, and a block is contiguous. The rest is known only to
    the device's kernels.
    """

    keys: torch.Tensor
    values: torch.Tensor
