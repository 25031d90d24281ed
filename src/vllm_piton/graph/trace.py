"""Records a forward pass at torch's dispatcher."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_piton import ops
from vllm_piton.graph.ir import (
    Buffer,
    Node,
    NotReplayableError,
    NumTokens,
    Size,
    View,
    leaves,
    map_leaves,
)

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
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


class CallMode(TorchDispatchMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.temporaries: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        # Those made from Python's numbers.
        self.literals: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            self.literals.add(args[0].untyped_storage())
        # In inference mode these arrive whole, and whether one copies is not in its schema.
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.namespace == "profiler" or _only_views(func):
            return func(*args, **kwargs)
        return self.call(func, ops.rebuild_args(func, args), kwargs)

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def run_idle(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return None if _only_signals(op) else op(*ops.flatten_args(op, args), **kwargs)


def _place(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Survey(CallMode):
    """Learns from a pass over one row which sizes are fixed."""

    def __init__(self) -> None:
        super().__init__(rows=1)
        self.sizes: set[int] = set()
        # Of the weights, caches and inputs that it used.
        self.held_places: set[Hashable] = set()

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = run_idle(op, args, kwargs)
        given = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        for leaf in leaves((args, kwargs, result)):
            if not isinstance(leaf, torch.Tensor):
                self.sizes.update([leaf] if type(leaf) is int else ())
            elif (storage := leaf.untyped_storage()) in given and storage not in self.temporaries:
                self.held_places.add(_place(leaf))
            else:
                self.temporaries[storage] = Buffer(storage.nbytes())
                self.sizes.update(leaf.shape, leaf.stride(), [int(leaf.storage_offset())])
        return result


class Recorder(CallMode):
    """For a pass over `rows` rows, a prime that divides none of the survey's sizes."""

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
        result = run_idle(op, args, kwargs)
        for leaf in leaves(result):
            if isinstance(leaf, torch.Tensor):
                storage = leaf.untyped_storage()
                if storage not in self._held and storage not in self.temporaries:
                    self.temporaries[storage] = Buffer(self._size(storage.nbytes()))
        node = Node(op, given, map_leaves(self._symbolic, result), named)
        if _values_shape_result(op, args) or any(
            isinstance(leaf, bool | int | float | NumTokens) for leaf in leaves(node.result)
        ):
            self.inspected += node.reads
        self.nodes.append(node)
        return result

    def inspect(self, tensor: torch.Tensor) -> None:
        self.inspected.append(self.view(tensor))

    def may_count_rows(self, tensor: torch.Tensor) -> bool:
        """False for a whole weight, whose sizes the prime may divide by chance."""
        return tensor._base is not None or tensor.untyped_storage() in self.temporaries

    def view(self, tensor: torch.Tensor) -> View:
        if tensor.is_conj() or tensor.is_neg():
            raise NotReplayableError("uses a lazily conjugated tensor")
        storage = tensor.untyped_storage()
        buffer = self.temporaries.get(storage) or self._held.setdefault(
            storage, Buffer(storage.nbytes(), storage)
        )
        if buffer.storage is not None:
            view = View.of(tensor, buffer, int)
            same = _place(tensor) in self._same_at_one_row
            return view if same else replace(view, shape=tuple(map(self._size, tensor.shape)))
        view = View.of(tensor, buffer, self._size)
        if isinstance(buffer.nbytes, NumTokens) and not view.has_token_dim:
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
        return NumTokens(size // self.rows)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
