"""The graph IR: a forward pass as operator calls on buffers, for any number of tokens.

A tensor is a `View` of a `Buffer`. So reshaping, slicing and transposing leave no node behind, and
aliasing is explicit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_piton import ops

_COLLECTIVES = frozenset(op.overload for op in ops.COLLECTIVES)


class NotReplayableError(Exception):
    """No single graph can represent the forward pass. The message completes "The pass ...".

    For example: "branches on the token count".
    """


@dataclass(frozen=True)
class NumTokens:
    """A symbolic size: `multiple` times the token count that a replay is given.

    If the pass has a `token_multiple`, that count is in groups of so many tokens.
    """

    multiple: int = 1


Size = int | NumTokens


def resolve(size: Size, num_tokens: int) -> int:
    """Return the value of a fixed or symbolic size in a step of `num_tokens`."""
    return size.multiple * num_tokens if isinstance(size, NumTokens) else size


@dataclass(eq=False)
class Buffer:
    """A piece of memory: a weight, a KV cache, an input or a temporary."""

    nbytes: Size
    # The storage of a weight, a KV cache or an input, which the graph keeps alive. A temporary has
    # none.
    storage: torch.UntypedStorage | None = None
    is_input: bool = False

    def new_storage(self, num_tokens: int, device: torch.device | None) -> torch.UntypedStorage:
        """Allocate uninitialized storage for this buffer in a step of `num_tokens`."""
        size = resolve(self.nbytes, num_tokens)
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


@dataclass(frozen=True)
class View:
    """A tensor in the graph: a strided view of a buffer, whose sizes may be symbolic.

    A dimension of size 1 has stride 0, so that equal views compare equal.
    """

    buffer: Buffer
    dtype: torch.dtype
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    @staticmethod
    def of_constant(tensor: torch.Tensor) -> "View":
        """Return a view with fixed sizes, on a new buffer that keeps the tensor's storage alive."""
        storage = tensor.untyped_storage()
        return View.of(tensor, Buffer(storage.nbytes(), storage), int)

    @staticmethod
    def of(tensor: torch.Tensor, buffer: Buffer, size: Callable[[int], Size]) -> "View":
        """Describe `tensor` as a view of `buffer`. `size` converts each size, stride and offset."""
        shape = tensor.shape
        strides = (
            size(stride) if n > 1 else 0 for n, stride in zip(shape, tensor.stride(), strict=True)
        )
        offset = size(int(tensor.storage_offset()))
        return View(buffer, tensor.dtype, offset, tuple(map(size, shape)), tuple(strides))

    @property
    def has_token_dim(self) -> bool:
        """True if the shape depends on the token count."""
        return any(isinstance(size, NumTokens) for size in self.shape)

    @property
    def has_static_layout(self) -> bool:
        """True if no element moves when the token count changes."""
        return not any(isinstance(size, NumTokens) for size in (self.offset, *self.strides))

    def permuted(self, *dimensions: int | None) -> "View":
        """Return a view of `dimensions` in the given order. None inserts a dimension of size 1."""
        shape = tuple(1 if dim is None else self.shape[dim] for dim in dimensions)
        strides = tuple(0 if dim is None else self.strides[dim] for dim in dimensions)
        return View(self.buffer, self.dtype, self.offset, shape, strides)

    def describes(self, tensor: torch.Tensor, num_tokens: int) -> bool:
        """Return whether `tensor` lies in its storage as this view lies in its buffer."""
        actual = View.of(tensor, self.buffer, int)
        shape = tuple(resolve(size, num_tokens) for size in self.shape)
        strides = tuple(
            resolve(s, num_tokens) * (n > 1) for s, n in zip(self.strides, shape, strict=True)
        )
        return actual == View(
            self.buffer, self.dtype, resolve(self.offset, num_tokens), shape, strides
        )

    def tensor(
        self, num_tokens: int, storage: torch.UntypedStorage, start: int = 0
    ) -> torch.Tensor:
        """Return this view as a tensor, with its buffer at byte `start` of `storage`."""
        shape = [resolve(size, num_tokens) for size in self.shape]
        strides = [resolve(stride, num_tokens) for stride in self.strides]
        offset = start // self.dtype.itemsize + resolve(self.offset, num_tokens)
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, offset, shape, strides)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to each leaf of nested lists, tuples, dicts and packed weights."""
    if isinstance(value, list):
        return [map_leaves(change, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_leaves(change, item) for item in value)
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, ops.PackedWeight):
        return value.map_tensors(change)
    return change(value)


def leaves(value: Any) -> Iterator[Any]:
    """Yield each leaf of nested lists, tuples, dicts and packed weights."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif isinstance(value, ops.PackedWeight):
        yield from value.tensors()
    else:
        yield value


def views_in(value: Any) -> list[View]:
    """Return the `View`s among the leaves of `value`."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, View)]


@dataclass(eq=False)
class Node:
    """One operator call. `reads`, `mutates` and `creates` list the views that it touches."""

    op: Any  # A torch operator overload.
    args: tuple[Any, ...]  # With a View for each tensor, also within a PackedWeight.
    result: Any = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name: str = self.op.name()
        self.reads = views_in((self.args, self.kwargs))
        schema = self.op._schema.arguments
        by_name = self.named_args
        self.mutates = views_in(
            [by_name.get(argument.name) for argument in schema if argument.is_write]
        )
        read = {view.buffer for view in self.reads}
        self.creates = [view for view in views_in(self.result) if view.buffer not in read]

    @property
    def named_args(self) -> dict[str, Any]:
        """The arguments by their names in the operator's schema, without omitted defaults."""
        names = (argument.name for argument in self.op._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)

    @property
    def is_collective(self) -> bool:
        """True if the node communicates with other ranks."""
        return self.op in _COLLECTIVES

    @property
    def is_pure(self) -> bool:
        """True if the node has no side effect, and its result depends only on its arguments."""
        random = torch.Tag.nondeterministic_seeded in self.op.tags
        known = self.op.namespace in ("aten", "piton") and not self.is_collective
        return known and self.result is not None and not self.mutates and not random

    def call(
        self, num_tokens: int, tensor_of: Callable[[View], torch.Tensor]
    ) -> list[tuple[View, torch.Tensor]]:
        """Call the operator through torch, and return (view, tensor) for each result it creates."""

        def bind(leaf: Any) -> Any:
            return tensor_of(leaf) if isinstance(leaf, View) else resolve(leaf, num_tokens)

        args = ops.flatten_args(self.op, map_leaves(bind, self.args))
        result = self.op(*args, **map_leaves(bind, self.kwargs))
        results = zip(leaves(self.result), leaves(result), strict=True)
        return [(view, tensor) for view, tensor in results if view in self.creates]

    def run(self, num_tokens: int, tensor_of: Callable[[View], torch.Tensor]) -> None:
        """Call the operator through torch, and copy its results into their buffers."""
        for view, tensor in self.call(num_tokens, tensor_of):
            target = tensor_of(view)
            assert target.shape == tensor.shape, f"{self.name} gave another shape than at capture"
            target.copy_(tensor)


class Graph:
    """Nodes in execution order, with indices by buffer. A graph pass returns a new graph."""

    def __init__(self, nodes: list[Node], output: View) -> None:
        self.nodes, self.output = nodes, output
        self.order = {node: index for index, node in enumerate(nodes)}
        self.mutated = {view.buffer for node in nodes for view in node.mutates}
        self.creator = {view.buffer: node for node in nodes for view in node.creates}
        self.readers: dict[Buffer, list[Node]] = defaultdict(list)
        for node in nodes:
            for buffer in {view.buffer for view in node.reads}:
                self.readers[buffer].append(node)

    def is_constant(self, view: View) -> bool:
        """Return whether the view has the same values and the same shape in every step."""
        buffer = view.buffer
        is_persistent = buffer.storage is not None and not buffer.is_input
        return (
            is_persistent
            and buffer not in self.mutated
            and not view.has_token_dim
            and view.has_static_layout
        )

    def replaced(self, changes: Mapping[Node, Node | None]) -> "Graph":
        """Return a graph in which each node in `changes` is replaced, or deleted if given None."""
        nodes = (changes.get(node, node) for node in self.nodes)
        return Graph([node for node in nodes if node], self.output)


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Return where an operator on `tensors` runs. Scalars and indices may be on the host."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def constant_value(view: View) -> torch.Tensor:
    """Return the tensor that a constant view stands for."""
    assert view.buffer.storage is not None
    return view.tensor(0, view.buffer.storage)
