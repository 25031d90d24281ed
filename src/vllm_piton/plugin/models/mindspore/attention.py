"""The paged attention (MHA, GQA and MLA) that a MindSpore Cell calls, as `Rank` returns it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mindspore
import torch

from vllm_piton.plugin.models.mindspore.runtime import to_mindspore, to_torch


def _checked(name: str, tensor: mindspore.Tensor, dtype: Any, *shape: int) -> torch.Tensor:
    """Return a Cell's tensor for torch, after checking that it is [num_tokens, *shape]."""
    if tensor.dtype != dtype:
        raise ValueError(f"Attention takes {name} in {dtype}, not in {tensor.dtype}.")
    x = to_torch(tensor)
    if x.shape[1:] != shape:
        sizes = ", ".join(map(str, shape))
        raise ValueError(
            f"Attention takes {name} as [num_tokens, {sizes}], not as {list(x.shape)}."
        )
    return x if x.stride(-1) == 1 else x.contiguous()


@dataclass(frozen=True)
class Attention:
    """One layer's causal MHA or GQA over the paged KV cache.

    `heads` and `kv_heads` are this TP rank's. The model's KV heads are split into `kv_parts`
    shards, which is fewer than the TP size where ranks replicate a KV head.
    """

    heads: int
    kv_heads: int
    kv_parts: int
    head_size: int
    dtype: Any
    _layer: Callable[..., torch.Tensor]

    def __call__(
        self, query: mindspore.Tensor, key: mindspore.Tensor, value: mindspore.Tensor
    ) -> mindspore.Tensor:
        """Cache `key` and `value`, and return the output [num_tokens, heads * head_size].

        `query` is [num_tokens, heads, head_size]. `key` and `value` have `kv_heads` heads.
        """
        inputs = (
            _checked("the query", query, self.dtype, self.heads, self.head_size),
            _checked("the key", key, self.dtype, self.kv_heads, self.head_size),
            _checked("the value", value, self.dtype, self.kv_heads, self.head_size),
        )
        return to_mindspore(self._layer(*(x.flatten(1) for x in inputs)))


@dataclass(frozen=True)
class LatentAttention:
    """One layer's MLA over the paged KV cache, with this TP rank's `heads`.

    The three sizes are DeepSeek's `kv_lora_rank`, `qk_nope_head_dim` and `qk_rope_head_dim`.
    """

    heads: int
    latent_size: int
    plain_size: int
    rotary_size: int
    dtype: Any
    _layer: Callable[..., torch.Tensor]

    def __call__(
        self, query: mindspore.Tensor, latent: mindspore.Tensor, rotary_key: mindspore.Tensor
    ) -> mindspore.Tensor:
        """Cache `latent` and `rotary_key`, and return the output [num_tokens, heads * v_head_dim].

        `query` is [num_tokens, heads, plain_size + rotary_size], `latent` is
        [num_tokens, latent_size], and `rotary_key` is [num_tokens, 1, rotary_size].
        """
        head_size = self.plain_size + self.rotary_size
        inputs = (
            _checked("the query", query, self.dtype, self.heads, head_size),
            _checked("the latent", latent, self.dtype, self.latent_size),
            _checked("the rotary key", rotary_key, self.dtype, 1, self.rotary_size),
        )
        return to_mindspore(self._layer(*inputs))
