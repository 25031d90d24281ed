"""Quantized weights that are still in a checkpoint's files.

They can be sliced, merged and stacked without being read. So a TP rank reads only its shard, and
the CPU packs it straight from the file, with no copy in between.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from vllm_piton.quant.checkpoint import StoredModule

# An origin has its source's number, counted from 1, above a row offset of so many bits.
_OFFSET_BITS = 40
# So many weights are gathered at a time, which keeps their indices in the CPU's caches.
_BAND_WEIGHTS = 1 << 20


def split_nibbles(pairs: Tensor) -> Tensor:
    """Unpack uint8 [..., K / 2] into its 4-bit fields [..., K], each byte's low one first."""
    wide = pairs.to(torch.int16, memory_format=torch.contiguous_format)
    fields = (wide | wide << 4).bitwise_and_(0x0F0F)
    return fields.flatten().view(torch.uint8).view(*pairs.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class StoredFields:
    """A tensor as an array of 4- or 8-bit fields, whose first is in the low bits of a byte.

    Weight k of a row is the field at the row's offset plus `column_offsets[k]`.
    """

    # Returns a context that holds the tensor's bytes, which must not be written to.
    open: Callable[[], AbstractContextManager[Tensor]]
    field_bits: int
    # True for two's complement. Otherwise an integer is stored with half of its range added.
    is_signed: bool
    column_offsets: Tensor

    def read(self, row_offsets: Tensor) -> Tensor:
        """Return the fields [num_rows, K] of these rows, as uint8."""
        k = len(self.column_offsets)
        fields = torch.empty(len(row_offsets), k, dtype=torch.uint8)
        num_rows = max(_BAND_WEIGHTS // k, 1)
        with self.open() as stored:
            for out, rows in zip(fields.split(num_rows), row_offsets.split(num_rows), strict=True):
                out.copy_(self._gather(stored, rows))
        return fields

    def _gather(self, stored: Tensor, rows: Tensor) -> Tensor:
        columns, per_byte = self.column_offsets, 8 // self.field_bits
        starts, k = rows + columns[0], len(columns)
        if (columns.diff() == 1).all() and not (k % per_byte or (starts % per_byte).any()):
            runs = stored.unfold(0, k // per_byte, 1).index_select(0, starts // per_byte)
            return runs if per_byte == 1 else split_nibbles(runs)
        indices = rows[:, None] + columns
        if per_byte == 1:
            return stored.take(indices)
        return stored.take(indices >> 1) >> (indices.byte() & 1) * 4 & 15


@dataclass(frozen=True, eq=False)
class UnreadWeights:
    """Where each row of a matrix, or of a stack, is stored. The origin 0 is a row of zeros."""

    origins: Tensor  # [..., N, 1], int64
    sources: tuple[StoredFields, ...]

    def outline(self, dtype: torch.dtype) -> Tensor:
        """Return a tensor of the weights' shape on the meta device."""
        shape = *self.origins.shape[:-1], len(self.sources[0].column_offsets)
        return torch.empty(shape, dtype=dtype, device="meta")

    def map_outputs(self, change: Callable[[Tensor], Tensor]) -> "UnreadWeights":
        """Apply `change`, which selects or pads output channels."""
        return replace(self, origins=change(self.origins))

    def take_inputs(self, inputs: slice | Tensor) -> "UnreadWeights":
        """Return these input channels."""
        sources = (replace(x, column_offsets=x.column_offsets[inputs]) for x in self.sources)
        return replace(self, sources=tuple(sources))

    @staticmethod
    def join(
        parts: Sequence["UnreadWeights"], join: Callable[[list[Tensor]], Tensor]
    ) -> "UnreadWeights":
        """Concatenate or stack weights, as `join` does it to tensors."""
        earlier = accumulate((len(x.sources) for x in parts), initial=0)
        origins = [
            part.origins.add(part.origins.sign(), alpha=count << _OFFSET_BITS)
            for part, count in zip(parts, earlier, strict=False)
        ]
        return UnreadWeights(join(origins), tuple(x for part in parts for x in part.sources))

    def runs(self) -> Iterator[tuple[StoredFields | None, slice, Tensor]]:
        """Yield each run of rows that share a source, with their offsets. None stands for zeros.

        The rows of a stack are counted through all its matrices.
        """
        origins, start = self.origins.flatten(), 0
        numbers, counts = (origins >> _OFFSET_BITS).unique_consecutive(return_counts=True)
        offsets = origins & (1 << _OFFSET_BITS) - 1
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            rows = slice(start, start := start + count)
            yield self.sources[number - 1] if number else None, rows, offsets[rows]

    def read(self, dtype: torch.dtype) -> Tensor:
        """Return the weights as `QuantizedMatrix.qweight` holds them."""
        weights = torch.zeros(self.outline(dtype).shape, dtype=torch.uint8)
        for source, rows, offsets in self.runs():
            if source:
                fields, half = source.read(offsets), 1 << source.field_bits - 1
                if dtype == torch.int8:
                    fields = fields.bitwise_xor_(half * source.is_signed).sub_(half)
                weights.flatten(0, -2)[rows] = fields
        return weights.view(dtype)


def locate_weights(
    module: StoredModule,
    part: str,
    shape: tuple[int, int],
    bits: int,
    *,
    is_signed: bool = False,
    is_transposed: bool = False,
    output_order: Sequence[int] | None = None,
) -> UnreadWeights:
    """Describe the weight [N, K] in a tensor whose dtype and shape have been checked.

    An element holds consecutive input channels, or else output channels in the fields that
    `output_order` lists. The tensor has a row for each output channel, unless it `is_transposed`.
    """
    dtype = module.info(part).dtype
    assert dtype
    per_element, (first, strides) = 8 * dtype.itemsize // bits, module.layout(part)
    row_stride, column_stride = (x * per_element for x in strides[:: -1 if is_transposed else 1])
    n, k = shape
    if output_order:
        rows, columns = _offsets(n, row_stride, output_order), _offsets(k, column_stride)
    else:
        rows, columns = _offsets(n, row_stride), _offsets(k, column_stride, range(per_element))
    source = StoredFields(partial(module.viewing, part), bits, is_signed, columns)
    return UnreadWeights(rows[:, None] + (first * per_element + (1 << _OFFSET_BITS)), (source,))


def _offsets(count: int, stride: int, fields: Sequence[int] = (0,)) -> Tensor:
    """Return the offsets of `count` weights, which fill `fields` of elements `stride` apart."""
    elements = torch.arange(-(-count // len(fields)))[:, None]
    return torch.tensor(fields).add(elements, alpha=stride).flatten()[:count]
