"""Tracks where a model's `load_weights` copies each checkpoint tensor.

Only the model knows how checkpoint names, TP shards and experts map to its parameters, and it
expresses that mapping by copying. The tracker intercepts each copy into a weight matrix, records
it, and defers it. So a matrix can come from any format, is read only when it is packed, and never
exists in float if it is quantized.

The model's code sees each tensor as copy-on-write, so neither a caller's tensors nor a file's pages
are ever modified or become part of the model.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode
from xxhash import xxh3_128_hexdigest

from vllm_piton.graph.trace import tensors_in
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.loader.copy_on_write import borrow, bytes_of, make_private
from vllm_piton.plugin.loader.placeholders import Placeholder, rearranged, rows_and_columns
from vllm_piton.plugin.lora.targets import Submatrix
from vllm_piton.quant.format import Part
from vllm_piton.quant.matrix import Matrix, QuantizedMatrix

aten = torch.ops.aten
# Makes the context that is entered around each read of a tensor's values.
ReadContext = Callable[[], AbstractContextManager[object]]


@dataclass(eq=False)
class SourceTensor:
    """A tensor that was offered to `model.load_weights`, and what the model did with it.

    For a quantized weight, the offered tensor is an uninitialized float placeholder.
    """

    name: str
    shape: torch.Size
    dtype: torch.dtype
    reading: ReadContext
    # For a placeholder: `CheckpointFormat.decode_part` on one matrix of a stack, by its index, or
    # with 0 on the only matrix. All of them take `packed_bytes` once they are packed.
    decode: Callable[[int, slice | Tensor, range], Part] | None = None
    packed_bytes: int = 0
    # Returns a float tensor's values again. Set only if that holds no memory in the meantime.
    reread: Callable[[], Tensor] | None = None
    # Where in the checkpoint's safetensors files the values are. Empty for any other tensor.
    stored_at: str = ""
    is_borrowed: bool = False
    # For each copy: the parameter, its rows, and the part of this tensor that filled those rows.
    destinations: list[tuple[nn.Parameter, range, Submatrix]] = field(default_factory=list)
    # The number of elements that were copied into parameters.
    num_copied: int = 0
    # Whether the model computed with the values or kept the tensor, instead of only copying.
    is_transformed: bool = False
    # Whether the model changed the order of a placeholder's elements.
    is_rearranged: bool = False

    def whole_matrix(self, index: int = 0) -> Matrix:
        """Decode all of one matrix of a placeholder."""
        assert self.decode
        return self.decode(index, slice(None), range(self.shape[-1]))[0]


class Write(NamedTuple):
    """One in-place write to a parameter."""

    extent: range  # From the first to the last element written, in the flattened parameter.
    num_elements: int  # Fewer than `len(extent)` for a strided write.
    source: SourceTensor | None


class _DeferredCopy(NamedTuple):
    rows: range
    source: SourceTensor
    load: Callable[[], Matrix]
    # Which of the source's elements `load` returns, in a form that is the same in every process.
    selection: object


def as_rows(tensor: Tensor) -> Tensor:
    """View a tensor as 2-D: [..., N, K] as [-1, K], and a vector [N] as [N, 1]."""
    return tensor.view(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)


def overlap(first: range, second: range) -> bool:
    """Return whether two ranges of step 1 have an element in common."""
    return first.start < second.stop and second.start < first.stop and bool(first and second)


def _extent(view: Tensor, base_address: int) -> range:
    """Return the range of elements that `view` spans, counted from `base_address`."""
    first = (view.data_ptr() - base_address) // view.itemsize
    reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return range(first, first + reach + 1 if view.numel() else first)


def _whole_rows(view: Tensor, base_address: int, base_shape: torch.Size) -> range | None:
    """Return the rows of its base that `view` covers, if they are whole and consecutive."""
    extent, row_size = _extent(view, base_address), base_shape[-1] if len(base_shape) > 1 else 1
    is_whole = row_size == 1 or (view.shape[-1:] == (row_size,) and extent.start % row_size == 0)
    is_run = is_whole and view.is_contiguous() and extent
    return range(extent.start // row_size, extent.stop // row_size) if is_run else None


def _submatrix(view: Tensor, source: SourceTensor) -> Submatrix | None:
    """Return the part of `source` that `view` covers. A row-parallel layer takes some columns."""
    row_size = source.shape[-1] if len(source.shape) > 1 else 1
    base_address = view.untyped_storage().data_ptr()
    if rows := _whole_rows(view, base_address, source.shape):
        return Submatrix(rows, range(row_size))
    if view.dim() != 2 or view.stride() != (row_size, 1) or not view.numel():
        return None
    row, column = divmod(_extent(view, base_address).start, row_size)
    return Submatrix(range(row, row + view.shape[0]), range(column, column + view.shape[1]))


def _dequantized(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantized()


def _decode_submatrix(decode: Callable[[], Part]) -> Matrix:
    matrix, columns = decode()
    if isinstance(matrix, Tensor):
        logger.warning_once("Piton holds some weights in float: no kernel reads their scheme.")
    elif shard := matrix.slice_inputs(columns):
        return shard
    else:
        logger.warning_once(
            "Piton holds some weights in float: the TP shards split their quantization groups "
            "unevenly."
        )
    return _dequantized(matrix)[:, columns.start : columns.stop]


def _deferred_decodes(
    source: SourceTensor, placeholder: Placeholder, view: Tensor, first_row: int
) -> list[_DeferredCopy]:
    """Return the copies that fill a matrix from `first_row` on with a view of a placeholder.

    There is one for each matrix of a stack, and none if the view is not rows of the weight.
    """
    assert source.decode
    if not (found := rows_and_columns(placeholder, view, source.shape[-1])):
        return []
    (rows, columns), n, copies = found, source.shape[-2], []
    indices, counts = (x.tolist() for x in (rows // n).unique_consecutive(return_counts=True))
    for index, taken in zip(indices, (rows % n).split(counts), strict=True):
        first, count = int(taken[0]), len(taken)
        is_run = torch.equal(taken, torch.arange(first, first + count))
        selection = slice(first, first + count) if is_run else taken
        load = partial(_decode_submatrix, partial(source.decode, index, selection, columns))
        where = index, selection if is_run else taken.tolist(), columns
        copies.append(_DeferredCopy(range(first_row, first_row + count), source, load, where))
        first_row += count
    return copies


def _deferred_view(rows: range, source: SourceTensor, view: Tensor) -> _DeferredCopy:
    """Return the copy that reads `view` again as [len(rows), -1], without keeping it alive."""
    reread, dtype = source.reread, view.dtype
    geometry = view.shape, view.stride(), view.storage_offset()
    assert reread

    def load() -> Tensor:
        return reread().view(dtype).as_strided(*geometry).reshape(len(rows), -1)

    return _DeferredCopy(rows, source, load, (dtype, geometry))


def _digest(values: Tensor) -> str:
    return xxh3_128_hexdigest(bytes_of(values.contiguous()).numpy().data)


def _mutated_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterable[Tensor]:
    arguments = func._schema.arguments
    values = dict(zip((x.name for x in arguments), args, strict=False)) | kwargs
    return tensors_in(
        [values.get(x.name) for x in arguments if x.alias_info and x.alias_info.is_write]
    )


class CopyTracker(TorchDispatchMode):
    """A dispatch mode that records all writes to a model's parameters, and defers matrix copies.

    `sources` has the offered tensors by name, and `writes` has each parameter's writes.
    """

    def __init__(
        self,
        model: nn.Module,
        matrices: Iterable[nn.Parameter],
        kept_shapes: Collection[tuple[int, ...]] = (),
    ) -> None:
        """Copies into `matrices` are deferred until `take_shards`.

        A tensor with one of `kept_shapes` can always be read again, if need be from a copy.
        """
        super().__init__()
        self._kept_shapes = kept_shapes
        self._parameters = WeakKeyDictionary(
            (x.untyped_storage(), x) for x in model.parameters() if x.is_contiguous()
        )
        self._deferred: dict[nn.Parameter, list[_DeferredCopy]] = {x: [] for x in matrices}
        self._offered: WeakKeyDictionary[UntypedStorage, SourceTensor] = WeakKeyDictionary()
        self._placeholders: WeakKeyDictionary[UntypedStorage, Placeholder] = WeakKeyDictionary()
        self.sources: dict[str, SourceTensor] = {}
        self.writes: dict[nn.Parameter, set[Write]] = defaultdict(set)

    def offer(
        self,
        name: str,
        tensor: Tensor,
        reread: Callable[[], Tensor] | None = None,
        reading: ReadContext = nullcontext,
        stored_at: str = "",
    ) -> Tensor:
        """Return a tracked, copy-on-write alias of `tensor`, to pass to `model.load_weights`.

        `reread` returns the same values later, contiguous and at the start of their storage.
        Without it, copies from `tensor` cannot be deferred.
        """
        if not reread and tuple(tensor.shape) in self._kept_shapes:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            reread = partial(borrow, tensor)
        source = SourceTensor(name, tensor.shape, tensor.dtype, reading, stored_at=stored_at)
        source.reread, source.is_borrowed = reread, True
        return self._register(source, borrow(tensor))

    def offer_placeholder(self, source: SourceTensor) -> Tensor:
        """Return a tracked, uninitialized float tensor that stands for a quantized weight."""
        tensor = torch.empty(source.shape, dtype=source.dtype, device="cpu")
        self._placeholders[tensor.untyped_storage()] = Placeholder(source.dtype)
        return self._register(source, tensor)

    def was_replaced(self, parameter: nn.Parameter) -> bool:
        """Return whether the model gave `parameter` new storage instead of copying into it."""
        return self._parameter_of(parameter) is not parameter

    def materialize_retained(self) -> None:
        """Give private memory and real values to the offered tensors that the model has kept."""
        if self._offered:
            gc.collect()
        for storage, source in list(self._offered.items()):
            self._materialize(storage)
            self._make_private(storage, source)

    def packed_bytes(self, matrix: nn.Parameter) -> int:
        """Return a lower bound on a matrix's packed size, given the formats of its shards."""
        size = matrix.nbytes
        for rows, source, *_ in (x for x in self._deferred[matrix] if x.source.decode):
            count = len(rows) * matrix.shape[-1]
            size += count * source.packed_bytes // source.shape.numel() - count * matrix.itemsize
        return size

    def take_shards(self, matrix: nn.Parameter) -> Iterator[Matrix]:
        """Read the shards [num_rows, K] of a matrix in row order, one per deferred copy.

        Rows without a deferred copy come from the parameter. A float shard is read-only, and keeps
        its file's pages mapped for as long as it lives.
        """
        shards = self._shards_of(matrix)
        self._deferred.pop(matrix, None)
        for shard in shards:
            if isinstance(shard, Tensor):
                yield shard
                continue
            with shard.source.reading():
                yield shard.load()

    def describe_shards(self, matrix: nn.Parameter) -> list[object]:
        """Return what `take_shards` would read: places in safetensors files, or else digests.

        With the files' content and format, the result decides every value of the matrix.
        """

        def describe(shard: Tensor | _DeferredCopy) -> object:
            if isinstance(shard, Tensor):
                return len(shard), _digest(shard)
            if shard.source.stored_at:
                return shard.rows, shard.source.stored_at, shard.selection
            values = _dequantized(shard.load())
            return shard.rows, values.dtype, _digest(values)

        return [matrix.shape, matrix.dtype, *map(describe, self._shards_of(matrix))]

    def _shards_of(self, matrix: nn.Parameter) -> list[Tensor | _DeferredCopy]:
        rows, next_row = as_rows(matrix.data), 0
        shards: list[Tensor | _DeferredCopy] = []
        for copy in sorted(self._deferred.get(matrix, ()), key=lambda x: x.rows.start):
            if next_row < copy.rows.start:
                shards.append(rows[next_row : copy.rows.start])
            shards.append(copy)
            next_row = copy.rows.stop
        return [*shards, rows[next_row:]] if next_row < len(rows) else shards

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        if args and (result := self._rearranged(func, args, kwargs)) is not None:
            return result
        if func is aten.copy_.default and args[0].is_set_to(args[1]):
            return args[0]
        target = self._parameter_of(args[0]) if args and func._schema.is_mutable else None
        if target is not None:
            is_plain_copy = func is aten.copy_.default and args[0].numel() == args[1].numel()
            if func is aten.copy_.default and not is_plain_copy and target in self._deferred:
                raise ValueError(
                    f"{list(args[1].shape)} would be repeated as {list(args[0].shape)}"
                )
            source = self._source_of(args[1]) if is_plain_copy else None
            self.writes[target].add(
                Write(_extent(args[0], target.data_ptr()), args[0].numel(), source)
            )
            if source:
                self._copy(target, args[0], source, args[1])
                return args[0]
        for tensor in _mutated_tensors(func, args, kwargs) if func._schema.is_mutable else ():
            if source := self._source_of(tensor):
                self._make_private(tensor.untyped_storage(), source)
        for tensor in tensors_in((args, kwargs)):
            self._flush(tensor)
            self._materialize(tensor.untyped_storage())
        return func(*args, **kwargs)

    def _register(self, source: SourceTensor, tensor: Tensor) -> Tensor:
        self.sources[source.name] = self._offered[tensor.untyped_storage()] = source
        return tensor

    def _parameter_of(self, view: object) -> nn.Parameter | None:
        return self._parameters.get(view.untyped_storage()) if isinstance(view, Tensor) else None

    def _source_of(self, view: Tensor) -> SourceTensor | None:
        return self._offered.get(view.untyped_storage())

    def _rearranged(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Return a new placeholder, if the operator only moves the elements of one."""
        storage = args[0].untyped_storage() if isinstance(args[0], Tensor) else None
        if storage is None or not (parent := self._placeholders.get(storage)):
            return None
        if not (result := rearranged(parent, func, args, kwargs)):
            return None
        (tensor, placeholder), source = result, self._offered[storage]
        self._placeholders[tensor.untyped_storage()], source.is_rearranged = placeholder, True
        return self._register(source, tensor)

    def _make_private(self, storage: UntypedStorage, source: SourceTensor) -> None:
        if source.is_borrowed:
            source.is_borrowed, source.reread = False, None
            with source.reading():
                make_private(storage)

    def _copy(self, target: nn.Parameter, dst: Tensor, source: SourceTensor, src: Tensor) -> None:
        """Copy `src` to `dst`, or defer that if it fills whole matrix rows and can be reread."""
        rows = _whole_rows(dst, target.data_ptr(), target.shape)
        if not rows and dst.dim() == 3 and dst.shape == src.shape and target in self._deferred:
            # One half of every expert's gate and up projection is whole rows of each.
            for dst_matrix, src_matrix in zip(dst, src, strict=True):
                self._copy(target, dst_matrix, source, src_matrix)
            return None
        source.num_copied += src.numel()
        placeholder = self._placeholders.get(src.untyped_storage())
        if rows and not source.is_rearranged and (submatrix := _submatrix(src, source)):
            source.destinations.append((target, rows, submatrix))
        self._flush(dst)

        deferred = self._deferred.get(target)
        if rows and deferred is not None and dst.shape[-1] == src.shape[-1]:
            if placeholder and (copies := _deferred_decodes(source, placeholder, src, rows.start)):
                return deferred.extend(copies)
            if source.reread:
                return deferred.append(_deferred_view(rows, source, src))
        if placeholder:
            self._materialize(src.untyped_storage())
        with source.reading():
            dst.copy_(src)
        return None

    def _flush(self, view: Tensor) -> None:
        """Perform the deferred copies that overlap `view`, which the model is about to access."""
        matrix = self._parameter_of(view)
        if matrix is None or not self._deferred.get(matrix):
            return
        extent, row_size = _extent(view, matrix.data_ptr()), matrix.shape[-1]
        touched = range(extent.start // row_size, -(-extent.stop // row_size))
        for copy in [x for x in self._deferred[matrix] if overlap(x.rows, touched)]:
            self._deferred[matrix].remove(copy)
            with copy.source.reading():
                shard = copy.load()
                if isinstance(shard, QuantizedMatrix):
                    logger.warning_once("Piton holds in float some weights that the model edits.")
                    shard = shard.dequantized()
                as_rows(matrix.data)[copy.rows.start : copy.rows.stop] = shard

    def _materialize(self, storage: UntypedStorage) -> None:
        """Note that the model uses an offered tensor's values, and dequantize a placeholder."""
        if not (source := self._offered.get(storage)):
            return
        source.is_transformed = True
        if placeholder := self._placeholders.pop(storage, None):
            logger.warning(
                "Piton holds %s in float, as the model's own code needs it.", source.name
            )
            indices = range(source.shape[:-2].numel())
            values = torch.cat([_dequantized(source.whole_matrix(i)).flatten() for i in indices])
            flat = torch.empty(0, dtype=placeholder.dtype, device="cpu").set_(storage)
            flat.copy_(
                values[placeholder.locate(torch.arange(len(flat)))]
                if placeholder.locate
                else values
            )
