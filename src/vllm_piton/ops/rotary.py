"""Rotary position embedding (RoPE)."""

import torch
from torch import Tensor

from vllm_piton.ops.operator import like_first, operator


def _rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    rotated, kept = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    first, second = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, -1)
    pairs = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat((torch.stack(pairs, dim=-1 if interleaved else -2).flatten(-2), kept), dim=-1)


@operator(lambda query, key, *_: (like_first(query), like_first(key)))
def rotary(
    query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Apply RoPE to the leading pairs of each head of query and key [num_tokens, heads, size].

    A row of `cos_sin` holds one position's cosines, then its sines. A pair is two neighbors if
    `interleaved`, or else one element from each half of the rotated part (the NeoX style).
    """
    angles = cos_sin[positions]
    return _rotate(query, angles, interleaved), _rotate(key, angles, interleaved)
