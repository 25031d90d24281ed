"""Tracing: records a forward pass's operator calls at torch's dispatcher."""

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
    """Return whether `op` has no result and mutates nothing. Only real steps make such a call."""
    return not op._schema.returns and not op._schema.is_mutable


def _has_data_dependent_shape(op: Any, args: Sequence[Any]) -> bool:
    """Return whether the shape of the call's result depends on its arguments' values."""
    if op is aten.index.Tensor:
        return any(
            index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
        )
    return torch.Tag.dynamic_output_shape in op.tags


class CallMode(TorchDispatchMode):
    """A dispatch mode that hands each operator call, except pure views, to `call`."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__()
        self.num_tokens = num_tokens
        self.temporaries: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        # The storages of tensors that were built from Python numbers.
        self.literals: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            self.literals.add(args[0].untyped_storage())
        # In inference mode composite operators arrive undecomposed, and their schemas do not say
        # whether they copy.
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.namespace == "profiler" or _only_views(func):
            return func(*args, **kwargs)
        return self.call(func, ops.rebuild_args(func, args), kwargs)

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Handle one operator call, and return its result. Packed weights arrive as records."""
        raise NotImplementedError


def run_idle(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator in a dummy step, which skips signals such as `ops.layer_written`."""
    return None if _only_signals(op) else op(*ops.flatten_args(op, args), **kwargs)


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Survey(CallMode):
    """Runs the forward pass on one token, to learn which sizes do not depend on the token count."""

    def __init__(self) -> None:
        super().__init__(num_tokens=1)
        self.sizes: set[int] = set()
        # The address, shape and strides of each weight, KV cache and input that the pass used.
        self.persistent_layouts: set[Hashable] = set()

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = run_idle(op, args, kwargs)
        argument_storages = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        for leaf in leaves((args, kwargs, result)):
            if not isinstance(leaf, torch.Tensor):
                self.sizes.update([leaf] if type(leaf) is int else ())
            elif (
                storage := leaf.untyped_storage()
            ) in argument_storages and storage not in self.temporaries:
                self.persistent_layouts.add(_layout(leaf))
            else:
                self.temporaries[storage] = Buffer(storage.nbytes())
                self.sizes.update(leaf.shape, leaf.stride(), [int(leaf.storage_offset())])
        return result


class Recorder(CallMode):
    """Traces a forward pass on `num_tokens` into graph nodes.

    That count is a prime that divides none of the `Survey`'s fixed sizes, so a size that it divides
    depends on the token count.
    """

    def __init__(self, num_tokens: int, inputs: Sequence[torch.Tensor], survey: Survey) -> None:
        super().__init__(num_tokens)
        self._fixed_layouts = survey.persistent_layouts
        self.nodes: list[Node] = []
        # The tensors whose values reached Python, or decided a shape.
        self.inspected: list[View] = []
        storages = (tensor.untyped_storage() for tensor in inputs)
        self._persistent = {
            storage: Buffer(storage.nbytes(), storage, is_input=True) for storage in storages
        }

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        symbolic_args, symbolic_kwargs = map_leaves(self._symbolic, (args, kwargs))
        result = run_idle(op, args, kwargs)
        for leaf in leaves(result):
            if isinstance(leaf, torch.Tensor):
                storage = leaf.untyped_storage()
                if storage not in self._persistent and storage not in self.temporaries:
                    self.temporaries[storage] = Buffer(self._size(storage.nbytes()))
        node = Node(op, symbolic_args, map_leaves(self._symbolic, result), symbolic_kwargs)
        if _has_data_dependent_shape(op, args) or any(
            isinstance(leaf, bool | int | float | NumTokens) for leaf in leaves(node.result)
        ):
            self.inspected += node.reads
        self.nodes.append(node)
        return result

    def inspect(self, tensor: torch.Tensor) -> None:
        """Note that Python has read the tensor's values."""
        self.inspected.append(self.view(tensor))

    def may_depend_on_num_tokens(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor's sizes may scale with the token count.

        That is False for a whole weight, whose sizes the prime may divide by chance.
        """
        return tensor._base is not None or tensor.untyped_storage() in self.temporaries

    def view(self, tensor: torch.Tensor) -> View:
        """Return the `View` that stands for `tensor`, with symbolic sizes."""
        if tensor.is_conj() or tensor.is_neg():
            raise NotReplayableError("uses a lazily conjugated tensor")
        storage = tensor.untyped_storage()
        buffer = self.temporaries.get(storage) or self._persistent.setdefault(
            storage, Buffer(storage.nbytes(), storage)
        )
        if buffer.storage is not None:
            view = View.of(tensor, buffer, int)
            is_fixed = _layout(tensor) in self._fixed_layouts
            return view if is_fixed else replace(view, shape=tuple(map(self._size, tensor.shape)))
        view = View.of(tensor, buffer, self._size)
        if isinstance(buffer.nbytes, NumTokens) and not view.has_token_dim:
            raise NotReplayableError("selects tokens by a fixed index")
        return view

    def _symbolic(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.view(leaf)
        return self._size(leaf) if type(leaf) is int else leaf

    def _size(self, size: int) -> Size:
        if size == 0 or size % self.num_tokens:
            return size
        if size % self.num_tokens**2 == 0:
            raise NotReplayableError("makes a tensor that grows with the square of the token count")
        return NumTokens(size // self.num_tokens)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors among the leaves of `value`."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
