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


class ActivationQuant(IntEnum):
    """How the input is rounded to int8 before it meets integer codes."""

    NONE = 0
    PER_GROUP = 1  # A scale for each `act_group_size` elements, from their largest magnitude.
    PER_TOKEN = 2  # A scale for each row, likewise.
    STATIC = 3  # The scale and the offset that calibration chose.
    HADAMARD = 4  # As SPANS, after `hadamard.rotate`. The codes are those of the rotated weight.


_TENSORS = ("qweight", "scales", "zeros", "perm", "input_scale_offset", "moments")


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """weight[n, order[k]] = (codes[n, k] - zeros[n, k // group]) * scales[n, k // group]

    With `Rounding.ROTATED`, each row of that is the `hadamard.rotate` of the weight's row. With
    `moments` too, it is that of (row - mean) / deviation.

    In a stack of matrices, each tensor has one more dimension in front.
    """

    qweight: Tensor  # [columns, depth], float8_e4m3fn or int8 within the range of `bits`.
    scales: Tensor  # [columns, groups], float32, and so are the zeros.
    bits: int
    group_size: int
    act_quant: ActivationQuant = ActivationQuant.NONE
    zeros: Tensor | None = None
    perm: Tensor | None = None
    input_scale_offset: Tensor | None = None  # The scale and the offset of static rounding.
    moments: Tensor | None = None  # [2, depth]: each input's mean weight and standard deviation.

    @property
    def shape(self) -> torch.Size:
        return self.qweight.shape

    @property
    def act_group_size(self) -> int:
        longest = 128 if self.bits == 8 else 64
        return longest if self.scales.shape[-1] == 1 else gcd(longest, self.group_size)

    def slice_outputs(self, rows: range) -> "QuantizedMatrix":
        part = slice(rows.start, rows.stop)
        zeros = None if self.zeros is None else self.zeros[part]
        return replace(self, qweight=self.qweight[part], scales=self.scales[part], zeros=zeros)

    def slice_inputs(self, inputs: range) -> "QuantizedMatrix | None":
        """The part that multiplies these inputs, unless it would cut groups into odd pieces."""
        if len(inputs) == self.shape[-1]:
            return self
        if self.perm is not None or self.act_quant is ActivationQuant.HADAMARD:
            return None
        within_one = inputs.start // self.group_size == (inputs.stop - 1) // self.group_size
        # The first is the same for all equal parts, and leaves no short group.
        sizes = gcd(self.group_size, inputs.start, len(inputs)), gcd(self.group_size, inputs.start)
        legal = [size for size in sizes if not size % GROUP_MULTIPLE]
        is_one_group = within_one and not (legal and self.group_size % len(inputs))
        if not is_one_group and not legal:
            return None
        group = len(inputs) if is_one_group else legal[0]
        groups = torch.arange(inputs.start, inputs.stop, group) // self.group_size
        zeros = None if self.zeros is None else self.zeros[:, groups]
        codes = self.qweight[:, inputs.start : inputs.stop].clone()
        return replace(
            self, qweight=codes, scales=self.scales[:, groups], zeros=zeros, group_size=group
        )

    def __getitem__(self, index: int) -> "QuantizedMatrix":
        """One matrix of a stack."""
        tensors = {name: getattr(self, name) for name in _TENSORS}
        own: dict[str, Any] = {name: x[index] for name, x in tensors.items() if x is not None}
        return replace(self, **own)

    def dequantized(self) -> Tensor:
        """The weight [columns, depth] in float32."""
        weight = self._scaled_codes()
        if self.act_quant is ActivationQuant.HADAMARD:
            weight = hadamard.unrotate(weight)
        if self.moments is not None:
            weight = weight * self.moments[1] + self.moments[0]
        return weight if self.perm is None else weight[:, self.perm.argsort()]

    def reference_gemm(self, x: Tensor) -> Tensor:
        """x @ weight.T for float32 x [rows, depth], which is rounded as `rounding` says."""
        x = x if self.perm is None else x[:, self.perm]
        if self.moments is None:
            return self._rounded(x) @ self._scaled_codes().T
        mean, deviation = self.moments
        return self._rounded(x * deviation) @ self._scaled_codes().T + x @ mean[:, None]

    def _scaled_codes(self) -> Tensor:
        def spread(table: Tensor) -> Tensor:
            return table.repeat_interleave(self.group_size, dim=-1)[..., : self.shape[-1]]

        codes = self.qweight.float() if self.zeros is None else self.qweight - spread(self.zeros)
        return codes * spread(self.scales)

    def _rounded(self, x: Tensor) -> Tensor:
        if self.act_quant is ActivationQuant.NONE:
            return x
        if self.input_scale_offset is not None:
            scale, offset = self.input_scale_offset
            return ((x / scale + offset).round().clamp(-128, 127) - offset) * scale
        if self.act_quant is ActivationQuant.HADAMARD:
            x = hadamard.rotate(x)
        span = x.shape[-1] if self.act_quant is ActivationQuant.PER_TOKEN else self.act_group_size
        return torch.cat([_by_own_peak(part) for part in x.split(span, dim=-1)], dim=-1)

    def can_stack_with(self, other: "QuantizedMatrix") -> bool:
        return all(
            same(self) == same(other)
            for same in (
                lambda m: (m.qweight.dtype, m.bits, m.act_quant, m.moments is None),
                lambda m: (m.shape[-1], min(m.group_size, m.shape[-1])),
            )
        )

    def can_concat_with(self, other: "QuantizedMatrix") -> bool:
        """Whether the rows of both can be one matrix, which takes its input in one way."""
        names = "perm", "input_scale_offset", "moments"
        pairs = ((getattr(self, name), getattr(other, name)) for name in names)
        return self.can_stack_with(other) and all(
            a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs
        )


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
    codes, scales = gather([m.qweight for m in matrices]), gather([m.scales for m in matrices])
    return replace(matrices[0], qweight=codes, scales=scales, zeros=zeros)


def concat_matrices(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    return matrices[0] if len(matrices) == 1 else _gathered(matrices, torch.cat)


def stack_matrices(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    order = None
    if any(each.perm is not None for each in matrices):
        natural = torch.arange(matrices[0].shape[-1])
        order = torch.stack([natural if each.perm is None else each.perm for each in matrices])
    ranges = [each.input_scale_offset for each in matrices if each.input_scale_offset is not None]
    moments = [each.moments for each in matrices if each.moments is not None]
    stack = _gathered(matrices, torch.stack if len(matrices) > 1 else lambda own: own[0][None])
    return replace(
        stack,
        perm=order,
        input_scale_offset=torch.stack(ranges) if ranges else None,
        moments=torch.stack(moments) if moments else None,
    )


def map_output_channels(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Applies `change`, which picks or pads rows, to each tensor that has them."""
    if isinstance(matrix, Tensor):
        return change(matrix)
    codes = change(matrix.qweight.view(torch.int8)).view(matrix.qweight.dtype)
    zeros = None if matrix.zeros is None else change(matrix.zeros)
    return replace(matrix, qweight=codes, scales=change(matrix.scales), zeros=zeros)
