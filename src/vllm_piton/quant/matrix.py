"""The device-neutral quantized weight: each checkpoint format decodes to it, for packing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from math import gcd
from typing import Any

import torch
from torch import Tensor

from vllm_piton.quant import hadamard
from vllm_piton.quant.levels import LEVEL_TABLES, Levels
from vllm_piton.quant.unread import UnreadWeights

# A quantization group's size is a multiple of this, unless the group is all of K.
INTEGER_GROUP_MULTIPLE, MINIFLOAT_GROUP_MULTIPLE = 32, 8
# The values of the FP4 (E2M1) codes 0 to 7. Adding 8 to a code negates its value.
FP4_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


class ActivationQuant(IntEnum):
    """How a GEMM's activations are quantized to int8 before they meet integer weights."""

    NONE = 0
    PER_GROUP = 1  # A dynamic scale for each `act_group_size` inputs, from their largest magnitude.
    PER_TOKEN = 2  # A dynamic scale for each token.
    STATIC = 3  # The scale and the offset that calibration chose.
    HADAMARD = 4  # PER_GROUP after `hadamard.rotate`. `qweight` is of the rotated weight.


# The tensors beside `qweight` that have a row for each output channel, and all that are beside it.
_BY_OUTPUT = "scales", "zeros", "channel_scales", "offsets", "factors", "offset_factors"
_TENSORS = *_BY_OUTPUT, "perm", "input_scale_offset", "moments"


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A quantized weight [N, K], or a stack of them with one more dimension in each tensor.

    weight[n, perm[k]] = (qweight[n, k] - zeros[n, g]) * scales[n, g], where g = k // group_size.
    Any `channel_scales` multiply that.

    With `ActivationQuant.HADAMARD`, each row of that formula is the `hadamard.rotate` of the
    weight's row. With `moments`, that row is first standardized to (row - mean) / deviation.

    A weight of blocks, which has a `block_size`, is level(qweight) * scale + offset instead. Block
    b = k // block_size has the scale scales[n, g] * factors[n, b], and its offset likewise.
    """

    qweight: (
        Tensor  # [N, K]: int8 within the range of `bits`, float8_e4m3fn, or FP4 codes in uint8.
    )
    scales: Tensor  # [N, num_groups], float32. `zeros` has the same shape and dtype.
    bits: int
    group_size: int
    act_quant: ActivationQuant = ActivationQuant.NONE
    zeros: Tensor | None = None
    perm: Tensor | None = None
    input_scale_offset: Tensor | None = None  # [2], for `ActivationQuant.STATIC`.
    moments: Tensor | None = None  # [2, K]: each input's mean weight and standard deviation.
    # [N, 1], for MXFP4, MXFP8 and NVFP4. Their `scales` fit a byte: none is negative, and none has
    # more than four significant bits.
    channel_scales: Tensor | None = None
    # For a weight of blocks: 16, 32, 64 or 128. Without `factors` it equals `group_size`.
    block_size: int = 0
    levels: int = Levels.UNIFORM  # With a table of `Levels`, `qweight` holds its indices.
    offsets: Tensor | None = None  # Like `scales`. With them, fewer than 8 bits are unsigned.
    factors: Tensor | None = None  # [N, num_blocks], int8. `offset_factors` is the same.
    offset_factors: Tensor | None = None
    # Where the weights are, if they have not been read. `qweight` is then on the meta device, and
    # `scales` and `zeros` may have the narrower dtypes in which the checkpoint has them.
    unread: UnreadWeights | None = None

    def loaded(self) -> "QuantizedMatrix":
        """Return this weight with its values in `qweight`, and its scales and zeros in float32."""
        if not self.unread:
            return self
        qweight = self.unread.read(self.qweight.dtype)
        zeros = None if self.zeros is None else self.zeros.float()
        return replace(self, qweight=qweight, scales=self.scales.float(), zeros=zeros, unread=None)

    def _with_unread(self, unread: UnreadWeights, **changed: Any) -> "QuantizedMatrix":
        return replace(self, **changed, qweight=unread.outline(self.qweight.dtype), unread=unread)

    @property
    def is_minifloat(self) -> bool:
        """Whether the weights are FP8 or FP4, and not integers."""
        return self.qweight.dtype != torch.int8

    @property
    def shape(self) -> torch.Size:
        """The weight's shape: [N, K], or [count, N, K] for a stack."""
        return self.qweight.shape

    @property
    def act_group_size(self) -> int:
        """The number of inputs that share one scale under per-group activation quantization."""
        if self.block_size:
            return self.block_size
        longest = 128 if self.bits == 8 else 64
        return longest if self.scales.shape[-1] == 1 else gcd(longest, self.group_size)

    def slice_outputs(self, rows: range) -> "QuantizedMatrix":
        """Return a view of the output channels `rows`, as for a column-parallel TP shard."""
        if rows == range(self.shape[0]):
            return self
        return self.map_outputs(lambda tensor: tensor[rows.start : rows.stop])

    def map_outputs(self, change: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        """Apply `change`, which selects or pads output channels, to each tensor that has them."""
        tensors = {name: getattr(self, name) for name in _BY_OUTPUT}
        changed: dict[str, Any] = {name: change(x) for name, x in tensors.items() if x is not None}
        if self.unread:
            return self._with_unread(self.unread.map_outputs(change), **changed)
        # torch has few operators for FP8.
        qweight = change(self.qweight.view(torch.int8)).view(self.qweight.dtype)
        return replace(self, qweight=qweight, **changed)

    def slice_inputs(self, inputs: range) -> "QuantizedMatrix | None":
        """Return the part that multiplies the input channels `inputs`, for a row-parallel shard.

        Return None if the weight is permuted or rotated, or if the cut would leave quantization
        groups of an unsupported size.
        """
        if len(inputs) == self.shape[-1]:
            return self
        if self.perm is not None or self.act_quant is ActivationQuant.HADAMARD:
            return None
        if self.block_size:
            run = gcd(inputs.start, len(inputs))
            return self.take_input_runs(torch.arange(inputs.start, inputs.stop, run) // run, run)
        within_one = inputs.start // self.group_size == (inputs.stop - 1) // self.group_size
        # Prefer the first size: it is the same for all equal shards, and leaves no short group.
        sizes = gcd(self.group_size, inputs.start, len(inputs)), gcd(self.group_size, inputs.start)
        multiple = MINIFLOAT_GROUP_MULTIPLE if self.is_minifloat else INTEGER_GROUP_MULTIPLE
        legal = [size for size in sizes if not size % multiple]
        is_one_group = within_one and not (legal and self.group_size % len(inputs))
        if not is_one_group and not legal:
            return None
        group_size = len(inputs) if is_one_group else legal[0]
        groups = torch.arange(inputs.start, inputs.stop, group_size) // self.group_size
        zeros = None if self.zeros is None else self.zeros[:, groups]
        shard = replace(self, scales=self.scales[:, groups], zeros=zeros, group_size=group_size)
        columns = slice(inputs.start, inputs.stop)
        if self.unread:
            return shard._with_unread(self.unread.take_inputs(columns))
        return replace(shard, qweight=self.qweight[:, columns].clone())

    def take_input_runs(self, runs: Tensor, size: int) -> "QuantizedMatrix | None":
        """Return the `runs` of `size` input channels of a weight of blocks, in that order.

        Return None if that would cut a block.
        """
        if size % max(self.block_size, INTEGER_GROUP_MULTIPLE):
            return None
        group_size = gcd(self.group_size, size)

        def take(table: Tensor | None, stored_size: int, new_size: int) -> Any:
            starts = (runs[:, None] * size + torch.arange(0, size, new_size)).flatten()
            return None if table is None else table[:, starts // stored_size]

        num_whole = self.shape[-1] // size
        return replace(
            self,
            qweight=self.qweight[:, : num_whole * size]
            .unflatten(1, (-1, size))[:, runs]
            .flatten(1),
            scales=take(self.scales, self.group_size, group_size),
            offsets=take(self.offsets, self.group_size, group_size),
            factors=take(self.factors, self.block_size, self.block_size),
            offset_factors=take(self.offset_factors, self.block_size, self.block_size),
            group_size=group_size,
        )

    def flattened(self, block_size: int = 0) -> "QuantizedMatrix":
        """Return a weight of blocks with the same values, and with neither factors nor levels.

        A `block_size` must divide the present one.
        """
        block_size = block_size or self.block_size

        def per_block(table: Tensor | None, factors: Tensor | None) -> Any:
            if table is None:
                return None
            starts = torch.arange(0, self.shape[-1], block_size, device=table.device)
            shared = table[..., starts // self.group_size]
            return shared if factors is None else shared * factors[..., starts // self.block_size]

        table = LEVEL_TABLES.get(Levels(self.levels))
        return replace(
            self,
            qweight=self.qweight.new_tensor(table)[self.qweight.int()] if table else self.qweight,
            bits=8 if table else self.bits,
            scales=per_block(self.scales, self.factors),
            offsets=per_block(self.offsets, self.offset_factors),
            group_size=block_size,
            block_size=block_size,
            levels=Levels.UNIFORM,
            factors=None,
            offset_factors=None,
        )

    def __getitem__(self, index: int) -> "QuantizedMatrix":
        """Return one matrix of a stack."""
        tensors = {name: getattr(self, name) for name in _TENSORS}
        selected: dict[str, Any] = {name: x[index] for name, x in tensors.items() if x is not None}
        if self.unread:
            return self._with_unread(self.unread.map_outputs(lambda x: x[index]), **selected)
        return replace(self, qweight=self.qweight[index], **selected)

    def dequantized(self) -> Tensor:
        """Return the weight [N, K] in float32."""
        weight = self._scaled_qweight()
        if self.act_quant is ActivationQuant.HADAMARD:
            weight = hadamard.unrotate(weight)
        if self.moments is not None:
            weight = weight * self.moments[1] + self.moments[0]
        return weight if self.perm is None else weight[:, self.perm.argsort()]

    def rounding_bounds(self) -> Tensor:
        """Return how far each weight [N, K] may be from a float one that was rounded to nearest.

        A power-of-two scale may clip: 8 becomes 6 in FP4, and 512 becomes 448 in FP8.
        """
        if self.block_size:
            # GGUF's quantizers search for a block's scale, and so may clip by a few levels.
            peaks = self.dequantized().abs().split(self.block_size, dim=-1)
            bounds = [x.amax(-1, keepdim=True).expand_as(x) for x in peaks]
            return torch.cat(bounds, dim=-1) * min(1, 2.0 ** (3 - self.bits))
        ones = torch.ones(self.shape, dtype=torch.int8)
        units = replace(self, qweight=ones, zeros=None, unread=None).dequantized().abs()
        if not self.is_minifloat:
            return units / 2
        smallest, share = (1 / 4, 1 / 3) if self.bits == 4 else (2**-10, 1 / 7)
        return torch.maximum(smallest * units, share * self.dequantized().abs())

    def reference_gemm(self, x: Tensor) -> Tensor:
        """Return x @ weight.T for float32 x [M, K], which is quantized as `act_quant` says."""
        x = x if self.perm is None else x[:, self.perm]
        if self.moments is None:
            return self._fake_quantize(x) @ self._scaled_qweight().T
        mean, deviation = self.moments
        return self._fake_quantize(x * deviation) @ self._scaled_qweight().T + x @ mean[:, None]

    def _scaled_qweight(self) -> Tensor:
        if self.unread:
            return self.loaded()._scaled_qweight()
        if self.factors is not None or self.levels:
            return self.flattened()._scaled_qweight()

        def per_input(table: Tensor) -> Tensor:
            return table.repeat_interleave(self.group_size, dim=-1)[..., : self.shape[-1]]

        values = self.qweight.float()
        if self.qweight.dtype == torch.uint8:
            magnitudes = values.new_tensor(FP4_MAGNITUDES)
            values = torch.cat((magnitudes, -magnitudes))[self.qweight.int()]
        if self.zeros is not None:
            values -= per_input(self.zeros)
        values *= per_input(self.scales)
        if self.offsets is not None:
            values += per_input(self.offsets)
        return values if self.channel_scales is None else values.mul_(self.channel_scales)

    def _fake_quantize(self, x: Tensor) -> Tensor:
        """Quantize the activations to int8 as `act_quant` says, and dequantize them again."""
        if self.act_quant is ActivationQuant.NONE:
            return x
        if self.input_scale_offset is not None:
            scale, offset = self.input_scale_offset
            return ((x / scale + offset).round().clamp(-128, 127) - offset) * scale
        if self.act_quant is ActivationQuant.HADAMARD:
            x = hadamard.rotate(x)
        group_size = (
            x.shape[-1] if self.act_quant is ActivationQuant.PER_TOKEN else self.act_group_size
        )
        return torch.cat(
            [_fake_quantize_dynamic(part) for part in x.split(group_size, dim=-1)], dim=-1
        )

    def can_stack_with(self, other: "QuantizedMatrix") -> bool:
        """Return whether both matrices have the same quantization format and the same K."""
        return all(
            key(self) == key(other)
            for key in (
                lambda m: (m.qweight.dtype, m.bits, m.act_quant),
                lambda m: (m.moments is None, m.channel_scales is None),
                lambda m: (m.block_size, m.levels, m.offsets is None, m.factors is None),
                lambda m: (m.shape[-1], min(m.group_size, m.shape[-1])),
            )
        )

    def can_concat_with(self, other: "QuantizedMatrix") -> bool:
        """Return whether the matrices can be concatenated along N: they treat their input alike."""
        names = "perm", "input_scale_offset", "moments"
        pairs = ((getattr(self, name), getattr(other, name)) for name in names)
        return self.can_stack_with(other) and all(
            a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs
        )


Matrix = Tensor | QuantizedMatrix


def _fake_quantize_dynamic(x: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale.where(scale != 0, 1)).round() * scale


def _join(
    matrices: Sequence[QuantizedMatrix], join: Callable[[list[Tensor]], Tensor]
) -> QuantizedMatrix:
    unread = [x.unread for x in matrices if x.unread]
    if len(unread) < len(matrices):
        matrices, unread = [x.loaded() for x in matrices], []

    def joined(name: str) -> Any:
        tensors = [getattr(matrix, name) for matrix in matrices]
        if all(x is None for x in tensors):
            return None
        # Only zero points can be missing from some.
        return join(
            [m.scales * 0 if x is None else x for m, x in zip(matrices, tensors, strict=True)]
        )

    tables = {name: joined(name) for name in _BY_OUTPUT}
    if unread:
        return matrices[0]._with_unread(UnreadWeights.join(unread, join), **tables)
    return replace(matrices[0], qweight=join([x.qweight for x in matrices]), **tables)


def _concat_rows(tensors: list[Tensor]) -> Tensor:
    """Concatenate along N, without transposing the tables that a checkpoint stores by group."""
    is_by_group = all(x.stride(0) < x.stride(1) for x in tensors)
    return torch.cat([x.T for x in tensors], dim=1).T if is_by_group else torch.cat(tensors)


def concat_matrices(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """Concatenate matrices along N. Each pair must satisfy `can_concat_with`."""
    return matrices[0] if len(matrices) == 1 else _join(matrices, _concat_rows)


def stack_matrices(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """Stack matrices [N, K] into [count, N, K]. Each pair must satisfy `can_stack_with`."""
    perm = None
    if any(matrix.perm is not None for matrix in matrices):
        identity = torch.arange(matrices[0].shape[-1])
        perm = torch.stack(
            [identity if matrix.perm is None else matrix.perm for matrix in matrices]
        )
    static_scales = [
        matrix.input_scale_offset for matrix in matrices if matrix.input_scale_offset is not None
    ]
    moments = [matrix.moments for matrix in matrices if matrix.moments is not None]
    stack = _join(matrices, torch.stack if len(matrices) > 1 else lambda tensors: tensors[0][None])
    return replace(
        stack,
        perm=perm,
        input_scale_offset=torch.stack(static_scales) if static_scales else None,
        moments=torch.stack(moments) if moments else None,
    )


def in_one_format(matrices: Sequence[QuantizedMatrix]) -> list[QuantizedMatrix]:
    """Return weights of blocks in a format that holds each of them exactly."""
    widened = [replace(x, bits=max(x.bits for x in matrices)) for x in matrices]
    if all(x.can_stack_with(widened[0]) for x in widened):
        return widened
    flat = [x.flattened(min(x.block_size for x in matrices)) for x in matrices]
    if any(x.offsets is not None for x in flat):
        flat = [replace(x, offsets=x.scales * 0) if x.offsets is None else x for x in flat]
    return [replace(x, bits=8) for x in flat]


def map_output_channels(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Apply `change`, which selects or pads output channels, to each tensor that has them."""
    return change(matrix) if isinstance(matrix, Tensor) else matrix.map_outputs(change)
