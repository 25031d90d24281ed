"""The base model's matrices as a LoRA adapter sees them: whole, and under canonical names."""

import re
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.quant.matrix import Matrix

LM_HEAD = "lm_head"
# transformers and checkpoints differ in which of these prefix a layer's name.
_WRAPPERS = frozenset(
    {
        "base_model",
        "model",
        "language_model",
        "text_model",
        "transformer",
        "backbone",
        "bert",
        "roberta",
        "forget_gate",
    }
)
_LAYER_INDEX = re.compile(r"(?:^|\.)layers\.(\d+)\.")
# Training changes a whole row of an embedding or none of it, so a few columns show the change.
_NUM_SAMPLED_COLUMNS = 16
# Rounding to bfloat16 moves a value by up to 2**-8 of itself, and a quantizer may round twice.
_RELATIVE_TOLERANCE = 2**-6


def experts_name(module: str) -> str | None:
    """Return the name for the routed experts of the decoder layer that a module is in."""
    match = _LAYER_INDEX.search(module)
    return match and f"the experts of layer {match[1]}"


def canonical_name(module: str) -> str:
    """Return a module's name without wrapper components such as `model` or `language_model`."""
    return ".".join(part for part in module.split(".") if part not in _WRAPPERS)


def _sampled_columns(weight: Tensor) -> Tensor:
    stride = max(weight.shape[1] // _NUM_SAMPLED_COLUMNS, 1)
    return weight[:, ::stride].to(torch.float32, copy=True)


class ColumnSample(NamedTuple):
    """A few columns of a base matrix, and how far each value may be from its float original."""

    values: Tensor
    rounding_bounds: Tensor | float

    @classmethod
    def of(cls, matrix: Matrix) -> "ColumnSample":
        """Sample a float or a quantized matrix [N, K], without ever holding it in float32."""
        if isinstance(matrix, Tensor):
            return cls(_sampled_columns(matrix), 0.0)
        parts = [
            matrix.slice_outputs(range(row, row + 1024)) for row in range(0, matrix.shape[0], 1024)
        ]
        return cls(
            torch.cat([_sampled_columns(part.dequantized()) for part in parts]),
            torch.cat([_sampled_columns(part.rounding_bounds()) for part in parts]),
        )

    def matches(self, weight: Tensor) -> bool:
        """Return whether `weight` is the matrix, or the float weight that was rounded to it."""
        errors = (_sampled_columns(weight) - self.values).abs() - self.rounding_bounds
        return bool((errors <= _RELATIVE_TOLERANCE * self.values.abs() + 1e-6).all())


class MatrixKind(Enum):
    """What a `BaseMatrix` is, which decides what an adapter may store for it."""

    LINEAR = auto()
    EMBEDDING = auto()
    # A linear layer of a pooler, such as a classifier. An adapter may replace it whole.
    POOLER = auto()
    # The shape of these three is [num_experts, intermediate_size, hidden_size].
    EXPERTS = auto()
    INTERLEAVED_EXPERTS = auto()  # The rows of the gate and the up projection alternate.
    UNGATED_EXPERTS = auto()


class BaseMatrix(NamedTuple):
    """A checkpoint weight that an adapter can update: its canonical name and unsharded shape."""

    name: str
    shape: tuple[int, ...]
    kind: MatrixKind = MatrixKind.LINEAR
    # Of an embedding or `lm_head`, to recognize an adapter's copy of it.
    sample: ColumnSample | None = None
    # The head size, if the model moves the even rows of each head in front of the odd ones.
    deinterleaved_head_size: int = 0
