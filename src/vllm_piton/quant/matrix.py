"""The quantized weight that every format is decoded to, and that every device packs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from math import gcd
from typing import Any

import torch
from torch import Tensor

from vllm_piton.quant import hadamard

# A group's size is a multiple of this, unless it is the whole depth.
GROUP_MULTIPLE = 32


class Rounding(IntEnum):
    """How the input is rounded to int8 before it meets integer codes."""

    NONE = 0
    SPANS = 1  # A scale for each `QuantizedMatrix.span` elements, from their largest magnitude.
    ROWS = 2  # A scale for each row, likewise.
    STATIC = 3  # The scale and the offset that calibration chose.
    ROTATED = 4  # As SPANS, after `hadamard.rotate`. The codes are those of the rotated weight.


_TENSORS = ("codes", "scales", "zeros", "order", "input_range", "moments")


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """weight[n, order[k]] = (codes[n, k] - zeros[n, k // group]) * scales[n, k // group]

    With `Rounding.ROTATED`, each row of that is the `hadamard.rotate` of the weight's row. With
    `moments` too, it is that of (row - mean) / deviation.

    In a stack of matrices, each tensor has one more dimension in front.
    """

    codes: Tensor  # [columns, depth], float8_e4m3fn or int8 within the range of `bits`.
    scales: Tensor  # [columns, groups], float32, and so are the zeros.
    bits: int
    group: int
    rounding: Rounding = Rounding.NONE
    zeros: Tensor | None = None
    order: Tensor | None = None
    input_range: Tensor | None = None  # The scale and the offset of static rounding.
    moments: Tensor | None = None  # [2, depth]: each input's mean weight and standard deviation.

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def span(self) -> int:
        longest = 128 if self.bits == 8 else 64
        return longest if self.scales.shape[-1] == 1 else gcd(longest, self.group)

    def rows(self, rows: range) -> "QuantizedMatrix":
        part = slice(rows.start, rows.stop)
        zeros = None if self.zeros is None else self.zeros[part]
        return replace(self, codes=self.codes[part], scales=self.scales[part], zeros=zeros)

    def inputs(self, inputs: range) -> "QuantizedMatrix | None":
        """The part that multiplies these inputs, unless it would cut groups into odd pieces."""
        if len(inputs) == self.shape[-1]:
            return self
        if self.order is not None or self.rounding is Rounding.ROTATED:
            return None
        within_one = inputs.start // self.group == (inputs.stop - 1) // self.group
        # The first is the same for all equal parts, and leaves no short group.
        sizes = gcd(self.group, inputs.start, len(inputs)), gcd(self.group, inputs.start)
        legal = [size for size in sizes if not size % GROUP_MULTIPLE]
        is_one_group = within_one and not (legal and self.group % len(inputs))
        if not is_one_group and not legal:
            return None
        group = len(inputs) if is_one_group else legal[0]
        groups = torch.arange(inputs.start, inputs.stop, group) // self.group
        zeros = None if self.zeros is None else self.zeros[:, groups]
        codes = self.codes[:, inputs.start : inputs.stop].clone()
        return replace(self, codes=codes, scales=self.scales[:, groups], zeros=zeros, group=group)

    def __getitem__(self, index: int) -> "QuantizedMatrix":
        """One matrix of a stack."""
        tensors = {name: getattr(self, name) for name in _TENSORS}
        own: dict[str, Any] = {name: x[index] for name, x in tensors.items() if x is not None}
        return replace(self, **own)

    def dequantized(self) -> Tensor:
        """The weight [columns, depth] in float32."""
        weight = self._scaled_codes()
        if self.rounding is Rounding.ROTATED:
            weight = hadamard.unrotate(weight)
        if self.moments is not None:
            weight = weight * self.moments[1] + self.moments[0]
        return weight if self.order is None else weight[:, self.order.argsort()]

    def product(self, x: Tensor) -> Tensor:
        """x @ weight.T for float32 x [rows, depth], which is rounded as `rounding` says."""
        x = x if self.order is None else x[:, self.order]
        if self.moments is None:
            return self._rounded(x) @ self._scaled_codes().T
        mean, deviation = self.moments
        return self._rounded(x * deviation) @ self._scaled_codes().T + x @ mean[:, None]

    def _scaled_codes(self) -> Tensor:
        def spread(table: Tensor) -> Tensor:
            return table.repeat_interleave(self.group, dim=-1)[..., : self.shape[-1]]

        codes = self.codes.float() if self.zeros is None else self.codes - spread(self.zeros)
        return codes * spread(self.scales)

    def _rounded(self, x: Tensor) -> Tensor:
        if self.rounding is Rounding.NONE:
            return x
        if self.input_range is not None:
            scale, offset = self.input_range
            return ((x / scale + offset).round().clamp(-128, 127) - offset) * scale
        if self.rounding is Rounding.ROTATED:
            x = hadamard.rotate(x)
        span = x.shape[-1] if self.rounding is Rounding.ROWS else self.span
        return torch.cat([_by_own_peak(part) for part in x.split(span, dim=-1)], dim=-1)

    def stacks_with(self, other: "QuantizedMatrix") -> bool:
        return all(
            same(self) == same(other)
            for same in (
                lambda m: (m.codes.dtype, m.bits, m.rounding, m.moments is None),
                lambda m: (m.shape[-1], min(m.group, m.shape[-1])),
            )
        )

    def joins(self, other: "QuantizedMatrix") -> bool:
        """Whether the rows of both can be one matrix, which takes its input in one way."""
        names = "order", "input_range", "moments"
        pairs = ((getattr(self, name), getattr(other, name)) for name in names)
        return self.stacks_with(other) and all(
            a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs
        )

    def as_tensors(self) -> list[Tensor]:
        """For the operators' references, which can take nothing else."""
        tensors = (getattr(self, name) for name in _TENSORS)
        kind = torch.tensor([self.bits, self.group, self.rounding])
        return [*(torch.empty(0) if each is None else each for each in tensors), kind]

    @staticmethod
    def from_tensors(tensors: Sequence[Tensor]) -> "QuantizedMatrix":
        codes, scales, *optional, kind = tensors
        bits, group, rounding = kind.tolist()
        present = (each if each.numel() else None for each in optional)
        return QuantizedMatrix(codes, scales, bits, group, Rounding(rounding), *present)


Matrix = Tensor | QuantizedMatrix


def _by_own_peak(x: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale.where(scale != 0, 1)).round() * scale


def _gathered(
    matrices: Sequence[QuantizedMatrix], gather: Callable[[list[Tensor]], Tensor]
) -> QuantizedMatrix:
    zeros = None
    if any(each.zeros is not None for each in matrices):
        zeros = gather([m.scales * 0 if m.zeros is None else m.zeros for m in matrices])
    codes, scales = gather([m.codes for m in matrices]), gather([m.scales for m in matrices])
    return replace(matrices[0], codes=codes, scales=scales, zeros=zeros)


def joined(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    return matrices[0] if len(matrices) == 1 else _gathered(matrices, torch.cat)


def stacked(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    order = None
    if any(each.order is not None for each in matrices):
        natural = torch.arange(matrices[0].shape[-1])
        order = torch.stack([natural if each.order is None else each.order for each in matrices])
    ranges = [each.input_range for each in matrices if each.input_range is not None]
    moments = [each.moments for each in matrices if each.moments is not None]
    stack = _gathered(matrices, torch.stack if len(matrices) > 1 else lambda own: own[0][None])
    return replace(
        stack,
        order=order,
        input_range=torch.stack(ranges) if ranges else None,
        moments=torch.stack(moments) if moments else None,
    )


def with_rows(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Applies `change`, which picks or pads rows, to each tensor that has them."""
    if isinstance(matrix, Tensor):
        return change(matrix)
    codes = change(matrix.codes.view(torch.int8)).view(matrix.codes.dtype)
    zeros = None if matrix.zeros is None else change(matrix.zeros)
    return replace(matrix, codes=codes, scales=change(matrix.scales), zeros=zeros)
