"""Watches where a model's own loading code puts the checkpoint's tensors.

Each model knows how its checkpoint's names, shards and experts map to its parameters, and says so
by copying. A copy into a matrix is noted and put off. So the matrix can come from any format, is
read only when it is packed, and never exists in float if it is quantized.

The model's code sees each tensor as copy-on-write, so neither a caller's tensors nor a file's pages
are ever changed, or become part of the model.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_piton.graph.trace import tensors_in
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.loader.copy_on_write import borrow, make_private
from vllm_piton.plugin.lora.targets import Submatrix
from vllm_piton.quant.matrix import Matrix, QuantizedMatrix

aten = torch.ops.aten
# Entered around each read of a tensor's values.
Reading = Callable[[], AbstractContextManager[object]]


@dataclass(eq=False)
class SourceTensor:
    """One tensor of the checkpoint. That of a quantized matrix is blank, and only stands for it."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    reading: Reading
    # Of a quantized matrix: how to read it, and the memory that it takes once it is packed.
    decode: Callable[[], QuantizedMatrix] | None = None
    packed_bytes: int = 0
    # Gives a float tensor's values again, if that costs no memory until then.
    reread: Callable[[], Tensor] | None = None
    is_borrowed: bool = False
    # Each parameter that took a block of it, with its own rows and that block.
    places: list[tuple[nn.Parameter, range, "Submatrix"]] = field(default_factory=list)
    copied: int = 0
    transformed: bool = False


class Write(NamedTuple):
    extent: range  # Of the parameter's elements.
    elements: int
    source: SourceTensor | None


class _Piece(NamedTuple):
    rows: range
    source: SourceTensor
    load: Callable[[], Matrix]


def as_rows(tensor: Tensor) -> Tensor:
    """A stack's matrices end to end, or a vector's elements as rows."""
    return tensor.view(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)


def _extent(view: Tensor, start: int) -> range:
    """The elements that `view` spans, counted from the address `start`."""
    first = (view.data_ptr() - start) // view.itemsize
    reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return range(first, first + reach + 1 if view.numel() else first)


def _rows(view: Tensor, start: int, shape: torch.Size) -> range | None:
    """Which rows `view` is of the tensor at `start`, if it is whole, consecutive ones."""
    extent, width = _extent(view, start), shape[-1] if len(shape) > 1 else 1
    whole = width == 1 or (view.shape[-1:] == (width,) and extent.start % width == 0)
    fits = whole and view.is_contiguous() and extent
    return range(extent.start // width, extent.stop // width) if fits else None


def _block(view: Tensor, source: SourceTensor) -> Submatrix | None:
    """Which part of the source `view` is. A row-parallel layer takes only some columns."""
    width = source.shape[-1] if len(source.shape) > 1 else 1
    start = view.untyped_storage().data_ptr()
    if rows := _rows(view, start, source.shape):
        return Submatrix(rows, range(width))
    if view.dim() != 2 or view.stride() != (width, 1) or not view.numel():
        return None
    row, column = divmod(_extent(view, start).start, width)
    return Submatrix(range(row, row + view.shape[0]), range(column, column + view.shape[1]))


def _decoded(decode: Callable[[], QuantizedMatrix], block: Submatrix) -> Matrix:
    rows = decode().slice_outputs(block.rows)
    if part := rows.slice_inputs(block.columns):
        return part
    logger.warning_once(
        "Piton holds some weights in float: the ranks' parts cut their groups of inputs unevenly."
    )
    return rows.dequantized()[:, block.columns.start : block.columns.stop]


def _viewed(reread: Callable[[], Tensor], view: Tensor, rows: int) -> Callable[[], Tensor]:
    """Return a function that gives the values of `view` as rows, without keeping `view` alive."""
    dtype, geometry = view.dtype, (view.shape, view.stride(), view.storage_offset())
    return lambda: reread().view(dtype).as_strided(*geometry).reshape(rows, -1)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterable[Tensor]:
    """The tensors that an operator changes in place."""
    arguments = func._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return tensors_in(
        [given.get(x.name) for x in arguments if x.alias_info and x.alias_info.is_write]
    )


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


class CopyTracker(TorchDispatchMode):
    def __init__(self, model: nn.Module, matrices: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self._parameters = WeakKeyDictionary(
            (each.untyped_storage(), each) for each in model.parameters() if each.is_contiguous()
        )
        self._pieces: dict[nn.Parameter, list[_Piece]] = {matrix: [] for matrix in matrices}
        self._stored: WeakKeyDictionary[UntypedStorage, SourceTensor] = WeakKeyDictionary()
        self.sources: dict[str, SourceTensor] = {}
        self.writes: dict[nn.Parameter, set[Write]] = defaultdict(set)

    def offer(
        self,
        name: str,
        tensor: Tensor,
        reread: Callable[[], Tensor] | None = None,
        reading: Reading = nullcontext,
    ) -> Tensor:
        """Return a copy-on-write alias of `tensor`, for the model's code to load.

        `reread` gives the same values later, contiguous and at the start of their storage. With
        it, copies into matrices wait until those are packed.
        """
        source = SourceTensor(
            name, tensor.shape, tensor.dtype, reading, reread=reread, is_borrowed=True
        )
        return self._noted(source, borrow(tensor))

    def offer_blank(self, source: SourceTensor) -> Tensor:
        """Return the blank tensor that stands for a quantized matrix."""
        return self._noted(source, torch.empty(source.shape, dtype=source.dtype, device="cpu"))

    def _noted(self, source: SourceTensor, tensor: Tensor) -> Tensor:
        self.sources[source.name] = self._stored[tensor.untyped_storage()] = source
        return tensor

    def was_replaced(self, parameter: nn.Parameter) -> bool:
        """Whether the model's code has given it other memory, in place of a copy."""
        return self._parameter_of(parameter) is not parameter

    def keep_adopted(self) -> None:
        """Give memory and values of their own to the offered tensors that the model still holds."""
        if self._stored:
            gc.collect()
        for storage, source in list(self._stored.items()):
            self._fill(storage)
            self._make_private(storage, source)

    def packed_bytes(self, matrix: nn.Parameter) -> int:
        """The least memory that a matrix takes once it is packed, by what was copied into it."""
        size = matrix.nbytes
        for rows, source, _ in (each for each in self._pieces[matrix] if each.source.decode):
            count = len(rows) * matrix.shape[-1]
            size += count * source.packed_bytes // source.shape.numel() - count * matrix.itemsize
        return size

    def take(self, matrix: nn.Parameter) -> Iterator[Matrix]:
        """Its rows in order, in runs as they were copied. A float run is valid until the next."""
        rows, done = as_rows(matrix.data), 0
        for piece in sorted(self._pieces.pop(matrix, ()), key=lambda each: each.rows.start):
            if done < piece.rows.start:
                yield rows[done : piece.rows.start]
            done = piece.rows.stop
            with piece.source.reading():
                yield piece.load()
        if done < len(rows):
            yield rows[done:]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func is aten.copy_.default and args[0].is_set_to(args[1]):
            return args[0]
        target = self._parameter_of(args[0]) if args and func._schema.is_mutable else None
        if target is not None:
            copies = func is aten.copy_.default and args[0].numel() == args[1].numel()
            if func is aten.copy_.default and not copies and target in self._pieces:
                raise ValueError(
                    f"{list(args[1].shape)} would be repeated as {list(args[0].shape)}"
                )
            source = self._source_of(args[1]) if copies else None
            self.writes[target].add(
                Write(_extent(args[0], target.data_ptr()), args[0].numel(), source)
            )
            if source:
                self._copy(target, args[0], source, args[1])
                return args[0]
        for tensor in _written(func, args, kwargs) if func._schema.is_mutable else ():
            if source := self._source_of(tensor):
                self._make_private(tensor.untyped_storage(), source)
        for tensor in tensors_in((args, kwargs)):
            self._settle(tensor)
            self._fill(tensor.untyped_storage())
        return func(*args, **kwargs)

    def _parameter_of(self, view: object) -> nn.Parameter | None:
        return self._parameters.get(view.untyped_storage()) if isinstance(view, Tensor) else None

    def _source_of(self, view: Tensor) -> SourceTensor | None:
        return self._stored.get(view.untyped_storage())

    def _make_private(self, storage: UntypedStorage, source: SourceTensor) -> None:
        if source.is_borrowed:
            source.is_borrowed, source.reread = False, None
            with source.reading():
                make_private(storage)

    def _copy(self, target: nn.Parameter, into: Tensor, source: SourceTensor, view: Tensor) -> None:
        """Later if it fills whole rows of a matrix, from something that costs nothing to keep."""
        source.copied += view.numel()
        rows = _rows(into, target.data_ptr(), target.shape)
        block = _block(view, source)
        if rows and block:
            source.places.append((target, rows, block))
        self._settle(into)

        decode, pieces = source.decode, self._pieces.get(target)
        if rows and pieces is not None and into.shape[-1] == view.shape[-1]:
            if decode and block:
                return pieces.append(_Piece(rows, source, partial(_decoded, decode, block)))
            if source.reread:
                return pieces.append(_Piece(rows, source, _viewed(source.reread, view, len(rows))))
        if decode:
            self._fill(view.untyped_storage())
        with source.reading():
            into.copy_(view)
        return None

    def _settle(self, view: Tensor) -> None:
        """Makes the copies that were put off, where the model's code is about to see them."""
        matrix = self._parameter_of(view)
        if matrix is None or not self._pieces.get(matrix):
            return
        extent, width = _extent(view, matrix.data_ptr()), matrix.shape[-1]
        touched = range(extent.start // width, -(-extent.stop // width))
        for piece in [each for each in self._pieces[matrix] if overlap(each.rows, touched)]:
            self._pieces[matrix].remove(piece)
            with piece.source.reading():
                content = piece.load()
                if isinstance(content, QuantizedMatrix):
                    logger.warning_once("Piton holds in float some weights that the model edits.")
                    content = content.dequantized()
                as_rows(matrix.data)[piece.rows.start : piece.rows.stop] = content

    def _fill(self, storage: UntypedStorage) -> None:
        """Gives a blank its values, since the model's code computes with them."""
        if not (source := self._stored.get(storage)):
            return
        source.transformed = True
        if decode := source.decode:
            logger.warning(
                "Piton holds %s in float, as the model's own code needs it.", source.name
            )
            source.decode = None
            blank = torch.empty(0, dtype=source.dtype, device="cpu").set_(storage)
            blank.view(source.shape).copy_(decode().dequantized())
