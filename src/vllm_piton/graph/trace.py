"""Records a forward pass at torch's dispatcher, and checks other passes against the record."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_piton.graph.ir import (
    Buffer,
    Node,
    NotReplayableError,
    Rows,
    Size,
    View,
    leaves,
    map_leaves,
    resolve,
)

aten = torch.ops.aten
_RESHAPES_STORAGE = (aten.resize_, aten.resize_as_, aten.set_)


def _only_views(op: Any) -> bool:
    if op.overloadpacket in _RESHAPES_STORAGE:
        raise NotReplayableError(f"calls {op.name()}")
    return op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags


def _only_signals(op: Any) -> bool:
    """Whether it has no result and changes no tensor. Such a call is for real steps only."""
    return not op._schema.returns and not op._schema.is_mutable


def _values_shape_result(op: Any, args: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    return torch.Tag.dynamic_output_shape in op.tags


class _Mode(TorchDispatchMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.temporaries: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        return func(*args, **kwargs) if _only_views(func) else self.call(func, args, kwargs)

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return None if _only_signals(op) else op(*args, **kwargs)


def _place(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Survey(_Mode):
    """Learns from a pass over one row which sizes are fixed."""

    def __init__(self) -> None:
        super().__init__(rows=1)
        self.sizes: set[int] = set()
        # Of the weights, caches and inputs that it used.
        self.held_places: set[Hashable] = set()

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = _run(op, args, kwargs)
        given = {tensor.untyped_storage() for tensor in _tensors_in((args, kwargs))}
        for leaf in leaves((args, kwargs, result)):
            if not isinstance(leaf, torch.Tensor):
                self.sizes.update([leaf] if type(leaf) is int else ())
            elif (storage := leaf.untyped_storage()) in given and storage not in self.temporaries:
                self.held_places.add(_place(leaf))
            else:
                self.temporaries[storage] = Buffer(storage.nbytes())
                self.sizes.update(leaf.shape, leaf.stride(), [int(leaf.storage_offset())])
        return result


class Recorder(_Mode):
    """For a pass over `rows` rows, where that is a prime which divides none of the survey's sizes."""

    def __init__(self, rows: int, inputs: Sequence[torch.Tensor], survey: Survey) -> None:
        super().__init__(rows)
        self._same_at_one_row = survey.held_places
        self.nodes: list[Node] = []
        # The tensors whose values reached Python, or decided a shape.
        self.inspected: list[View] = []
        storages = (tensor.untyped_storage() for tensor in inputs)
        self._held = {each: Buffer(each.nbytes(), each, is_input=True) for each in storages}

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given, named = map_leaves(self._symbolic, (args, kwargs))
        result = _run(op, args, kwargs)
        for leaf in leaves(result):
            if isinstance(leaf, torch.Tensor):
                storage = leaf.untyped_storage()
                if storage not in self._held and storage not in self.temporaries:
                    self.temporaries[storage] = Buffer(self._size(storage.nbytes()))
        node = Node(op, given, map_leaves(self._symbolic, result), named)
        if _values_shape_result(op, args) or any(
            isinstance(leaf, bool | int | float | Rows) for leaf in leaves(node.result)
        ):
            self.inspected += node.reads
        self.nodes.append(node)
        return result

    def inspect(self, tensor: torch.Tensor) -> None:
        self.inspected.append(self.view(tensor))

    def view(self, tensor: torch.Tensor) -> View:
        storage = tensor.untyped_storage()
        buffer = self.temporaries.get(storage) or self._held.setdefault(
            storage, Buffer(storage.nbytes(), storage)
        )
        if buffer.storage is not None:
            view = View.of(tensor, buffer, int)
            same = _place(tensor) in self._same_at_one_row
            return view if same else replace(view, shape=tuple(map(self._size, tensor.shape)))
        view = View.of(tensor, buffer, self._size)
        if isinstance(buffer.nbytes, Rows) and not view.has_rows:
            raise NotReplayableError("picks out rows by their number")
        return view

    def _symbolic(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.view(leaf)
        return self._size(leaf) if type(leaf) is int else leaf

    def _size(self, size: int) -> Size:
        if size == 0 or size % self.rows:
            return size
        if size % self.rows**2 == 0:
            raise NotReplayableError("makes a tensor that grows with the square of the row count")
        return Rows(size // self.rows)


class Checker(_Mode):
    """Raises unless a pass over `rows` rows makes the recorded calls on the same memory.

    Without `compute`, results are left uninitialised, so that any row count is quick.
    """

    def __init__(self, rows: int, nodes: Sequence[Node], compute: bool) -> None:
        super().__init__(rows)
        self._nodes: Iterator[Node] = iter(nodes)
        self._compute = compute
        self._mutated = {view.buffer for node in nodes for view in node.mutates}

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        node = next(self._nodes, None)
        if not node or node.op is not op:
            raise self._differs(op.name())
        self._expect((node.args, node.kwargs), (args, kwargs), op.name())

        if self._compute:
            result = _run(op, args, kwargs)
        else:
            given = dict(zip(node.reads, _tensors_in((args, kwargs)), strict=True))
            result = map_leaves(self._blank_maker(given), node.result)
        for view, tensor in zip(leaves(node.result), leaves(result), strict=False):
            if view in node.makes:
                self.temporaries[tensor.untyped_storage()] = view.buffer
        self._expect(node.result, result, op.name())
        return result

    def finish(self, output: View, tensor: torch.Tensor) -> None:
        if node := next(self._nodes, None):
            raise self._differs(node.name)
        self._expect(output, tensor, "its result")

    def _blank_maker(self, given: dict[View, torch.Tensor]) -> Callable[[Any], Any]:
        device = next((tensor.device for tensor in given.values()), None)

        def blank(leaf: Any) -> Any:
            if not isinstance(leaf, View):
                return leaf
            if leaf in given:
                return given[leaf]
            if folded := leaf.buffer.storage:
                return leaf.tensor(self.rows, folded.clone())
            size = resolve(leaf.buffer.nbytes, self.rows)
            return leaf.tensor(self.rows, torch.UntypedStorage(size, device=device))

        return blank

    def _expect(self, recorded: Any, seen: Any, where: str) -> None:
        recorded, seen = list(leaves(recorded)), list(leaves(seen))
        if len(recorded) != len(seen) or not all(map(self._matches, recorded, seen)):
            raise self._differs(where)

    def _matches(self, recorded: Any, seen: Any) -> bool:
        if not isinstance(seen, torch.Tensor):
            return bool(resolve(recorded, self.rows) == seen)
        if not isinstance(recorded, View) or not self._holds(
            recorded.buffer, seen.untyped_storage()
        ):
            return False
        view = View.of(seen, recorded.buffer, int)
        sizes = (recorded.offset, *recorded.shape, *recorded.strides)
        expected = [resolve(size, self.rows) for size in sizes]
        return (
            view.dtype == recorded.dtype and [view.offset, *view.shape, *view.strides] == expected
        )

    def _holds(self, buffer: Buffer, storage: torch.UntypedStorage) -> bool:
        if buffer.storage is None or storage in self.temporaries:
            return self.temporaries.get(storage) is buffer
        # A small tensor that each pass makes anew from Python's numbers is a constant too.
        return storage is buffer.storage or (
            buffer not in self._mutated
            and not buffer.is_input
            and storage.nbytes() <= 4096
            and storage.tolist() == buffer.storage.tolist()
        )

    def _differs(self, where: str) -> NotReplayableError:
        return NotReplayableError(f"takes another path for {self.rows} rows, at {where}")


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
