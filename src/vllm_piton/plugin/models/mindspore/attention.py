"""Piton's attention layers, as a Cell calls them. Each has its own part of the paged cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mindspore
import torch

from vllm_piton.plugin.models.mindspore.runtime import to_mindspore, to_torch


def _rows(name: str, tensor: mindspore.Tensor, dtype: Any, *shape: int) -> torch.Tensor:
    if tensor.dtype != dtype:
        raise ValueError(f"Attention takes {name} in {dtype}, not in {tensor.dtype}.")
    own = to_torch(tensor)
    if own.shape[1:] != shape:
        sizes = ", ".join(map(str, shape))
        raise ValueError(f"Attention takes {name} as [rows, {sizes}], not as {list(own.shape)}.")
    return own if own.stride(-1) == 1 else own.contiguous()


@dataclass(frozen=True)
class Attention:
    """`heads` and `kv_heads` are this rank's, which has one of `kv_parts` of the latter."""

    heads: int
    kv_heads: int
    kv_parts: int
    head_size: int
    dtype: Any
    _layer: Callable[..., torch.Tensor]

    def __call__(
        self, query: mindspore.Tensor, key: mindspore.Tensor, value: mindspore.Tensor
    ) -> mindspore.Tensor:
        """Each is [rows, heads, head_size]. The result is [rows, heads * head_size]."""
        given = (
            _rows("the query", query, self.dtype, self.heads, self.head_size),
            _rows("the key", key, self.dtype, self.kv_heads, self.head_size),
            _rows("the value", value, self.dtype, self.kv_heads, self.head_size),
        )
        return to_mindspore(self._layer(*(each.flatten(1) for each in given)))


@dataclass(frozen=True)
class LatentAttention:
    """`heads` are this rank's."""

    heads: int
    latent_size: int
    plain_size: int
    rotary_size: int
    dtype: Any
    _layer: Callable[..., torch.Tensor]

    def __call__(
        self, query: mindspore.Tensor, latent: mindspore.Tensor, rotary_key: mindspore.Tensor
    ) -> mindspore.Tensor:
        """From [rows, heads, plain + rotary], [rows, latent] and [rows, 1, rotary].

        The result is [rows, heads * value size].
        """
        given = (
            _rows("the query", query, self.dtype, self.heads, self.plain_size + self.rotary_size),
            _rows("the latent", latent, self.dtype, self.latent_size),
            _rows("the rotary key", rotary_key, self.dtype, 1, self.rotary_size),
        )
        return to_mindspore(self._layer(*given))
