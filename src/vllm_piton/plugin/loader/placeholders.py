"""Follows a quantized weight's placeholder through the copies that rearrange it.

Models permute the rows of Q and K, transpose stacks of experts, and pick experts by index. None of
that needs the values, so the result is another placeholder, which knows its elements' origin.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class Placeholder(NamedTuple):
    """The contents of an uninitialized storage that stands for elements of a quantized weight."""

    dtype: torch.dtype
    # Maps offsets in the storage to offsets in the weight. None if they are the same.
    locate: Callable[[Tensor], Tensor] | None = None

    def weight_offsets(self, offsets: Tensor) -> Tensor:
        """Return where in the flattened weight the storage's elements at `offsets` are from."""
        return self.locate(offsets) if self.locate else offsets


class _Geometry(NamedTuple):
    """A view's place in its storage, which this record does not keep alive."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    # The entries of the view's first dimension that are taken, or None for all.
    selected: Tensor | None = None

    def offsets(self, flat_indices: Tensor) -> Tensor:
        offsets = torch.full_like(flat_indices, self.start)
        for size, stride in zip(self.shape[:0:-1], self.strides[:0:-1], strict=True):
            offsets += flat_indices % size * stride
            flat_indices = flat_indices // size
        first = flat_indices if self.selected is None else self.selected[flat_indices]
        return offsets + first * self.strides[0]


def _geometry_of(view: Tensor, selected: Tensor | None = None) -> _Geometry:
    return _Geometry(tuple(view.shape), view.stride(), int(view.storage_offset()), selected)


def _locate(parent: Placeholder, geometry: _Geometry, offsets: Tensor) -> Tensor:
    return parent.weight_offsets(geometry.offsets(offsets))


def rearranged(
    parent: Placeholder, func: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Placeholder] | None:
    """Return the result of an operator on a view of `parent`, if it only moves elements."""
    view, selected = args[0], None
    shape, dtype = view.shape, kwargs.get("dtype") or view.dtype
    if func is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dim() == 1:
        selected = torch.arange(len(view))[args[1][0]]
        shape = len(selected), *shape[1:]
    elif func not in (aten.clone.default, aten._to_copy.default):
        return None
    if not (view.dim() and dtype.is_floating_point):
        return None
    locate = partial(_locate, parent, _geometry_of(view, selected))
    return torch.empty(shape, dtype=dtype, device="cpu"), Placeholder(dtype, locate)


def rows_and_columns(
    placeholder: Placeholder, view: Tensor, row_size: int
) -> tuple[Tensor, range] | None:
    """Return the weight's row for each row of `view`, and the columns that all of them take.

    The weight's rows have `row_size` elements. Return None unless each row of the view is the same
    run of columns.
    """
    width, geometry = view.shape[-1], _geometry_of(view)
    if not placeholder.locate and geometry.strides == (row_size, 1):
        row, column = divmod(geometry.start, row_size)
        if column + width <= row_size:
            return torch.arange(row, row + len(view)), range(column, column + width)
    row_starts = torch.arange(0, view.numel(), width)
    starts, ends, first_row = (
        placeholder.weight_offsets(geometry.offsets(indices))
        for indices in (row_starts, row_starts + width - 1, torch.arange(width))
    )
    column = int(starts[0]) % row_size
    is_run = torch.equal(first_row, starts[0] + torch.arange(width)) and column + width <= row_size
    are_alike = (starts % row_size == column).all() and (ends - starts == width - 1).all()
    return (starts // row_size, range(column, column + width)) if is_run and are_alike else None
