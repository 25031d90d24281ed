"""The Hadamard rotation for int8, which spreads a row's outliers over blocks of up to 128 elements.

The rotation is orthogonal, so applying it to both activations and weights leaves a GEMM's result
unchanged. Both then look Gaussian, and neither loses its small values to one outlier's scale.

A block is multiplied by fixed signs and then by the normalized Walsh-Hadamard matrix. The last
block ends with the row, and so may overlap the one before it. A row of fewer than 32 elements stays
as it is. csrc/kernels/hadamard.h gives the same bits.
"""

import torch
from torch import Tensor

_BLOCK_SIZES = (128, 64, 32)
# The Rudin-Shapiro sequence. Without signs, a block's mean would gather in one element.
_SIGNS = tuple((-1) ** (k & k >> 1).bit_count() for k in range(max(_BLOCK_SIZES)))


def rotate(x: Tensor) -> Tensor:
    """Return the Hadamard rotation of a float32 tensor [..., K] along its last dimension."""
    result = x.clone(memory_format=torch.contiguous_format)
    for blocks in _blocks(result):
        blocks.copy_(_walsh_hadamard(blocks * _scaled_signs(blocks)))
    return result


def unrotate(x: Tensor) -> Tensor:
    """Return the inverse of `rotate` for a float32 tensor [..., K]."""
    result = x.clone(memory_format=torch.contiguous_format)
    for blocks in reversed(_blocks(result)):
        blocks.copy_(_walsh_hadamard(blocks) * _scaled_signs(blocks))
    return result


def _blocks(x: Tensor) -> list[Tensor]:
    """Return views [..., num_blocks, size]: the whole blocks, and then any overlapping last one."""
    k = x.shape[-1]
    size = next((size for size in _BLOCK_SIZES if size <= k), None)
    if size is None:
        return []
    whole = x[..., : k - k % size].unflatten(-1, (-1, size))
    return [whole, x[..., None, -size:]] if k % size else [whole]


def _scaled_signs(blocks: Tensor) -> Tensor:
    size = blocks.shape[-1]
    return blocks.new_tensor(_SIGNS[:size]) * size**-0.5


def _walsh_hadamard(blocks: Tensor) -> Tensor:
    """Return the unnormalized Walsh-Hadamard transform of the last dimension, a power of two.

    It uses butterflies and no GEMM, so that a row's rounding does not depend on the number of rows.
    """
    size = blocks.shape[-1]
    # With the blocks last, each butterfly runs over contiguous memory.
    source = blocks.reshape(-1, size).T.clone(memory_format=torch.contiguous_format)
    target = torch.empty_like(source)
    for level in range(size.bit_length() - 1):
        shape = size >> level + 1, 2, source.shape[1] << level
        (low, high), (sums, differences) = (
            source.view(shape).unbind(1),
            target.view(shape).unbind(1),
        )
        torch.add(low, high, out=sums)
        torch.sub(low, high, out=differences)
        source, target = target, source
    return source.T.unflatten(0, blocks.shape[:-1])
