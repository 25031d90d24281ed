"""The transforms that ModelSlim's FlatQuant and online QuaRot apply to a linear layer's input.

Each views runs of the input as matrices X, and computes left^T X right. That is linear, so it can
be folded into the weight. The folded weight is in float, and any TP rank can take a slice of it.
"""

import torch
from torch import Tensor

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.matrix import Matrix

# The names of `left` and `right`. A missing one is the identity.
_TRANSFORMS = (
    ("left_trans", "right_trans"),
    ("heads_rotation", ""),
    ("kronecker_rotation_m", "kronecker_rotation_n"),
)
_MATRICES = tuple(name for names in _TRANSFORMS for name in names if name)
# `clip_ratio` only narrows the range of 4-bit activations.
TRANSFORM_TENSORS = *_MATRICES, "clip_ratio"


def has_transform(module: StoredModule) -> bool:
    """Return whether a module's input must be transformed."""
    return any(part in module for part in _MATRICES)


def fold_transforms(module: StoredModule, matrix: Matrix) -> Matrix:
    """Return the weight [N, K] that gives the module's output from its untransformed input."""
    for names in _TRANSFORMS if has_transform(module) else ():
        left, right = (_read_square(module, part) for part in names)
        if left is None and right is None:
            continue
        weight = matrix if isinstance(matrix, Tensor) else matrix.dequantized()
        k, num_rows = weight.shape[1], 1 if left is None else len(left)
        num_columns = k // num_rows if right is None else len(right)
        if not num_columns or k % (num_rows * num_columns):
            part = names[left is None]
            raise module.error(part, f"does not fit the {k} inputs of its weight")
        runs = weight.reshape(-1, num_rows, num_columns)
        runs = runs if right is None else runs @ right.T
        matrix = (runs if left is None else torch.matmul(left, runs)).view(weight.shape)
    return matrix


def _read_square(module: StoredModule, part: str) -> Tensor | None:
    if part not in module:
        return None
    size = module.matrix_shape(part)[0]
    return module.read_floats(part, (size, size))
