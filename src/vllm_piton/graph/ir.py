"""A forward pass as operators on memory, for any number of rows.

A tensor is a view of a buffer. So reshaping, slicing and transposing leave no node behind, and
aliasing is plain to see.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_piton import ops

_COLLECTIVES = frozenset(each.overload for each in ops.COLLECTIVES)


class NotReplayableError(Exception):
    """One plan cannot stand for the forward pass. The message says what it does."""


@dataclass(frozen=True)
class NumTokens:
    """A multiple of the row count, or of the count of units if rows come several at a time."""

    multiple: int = 1


Size = int | NumTokens


def resolve(size: Size, rows: int) -> int:
    return size.multiple * rows if isinstance(size, NumTokens) else size


@dataclass(eq=False)
class Buffer:
    nbytes: Size
    # That of a weight, a cache or an input, which the graph keeps alive. A temporary has none.
    storage: torch.UntypedStorage | None = None
    is_input: bool = False

    def new_storage(self, rows: int, device: torch.device | None) -> torch.UntypedStorage:
        size = resolve(self.nbytes, rows)
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


@dataclass(frozen=True)
class View:
    """A dimension of size 1 has stride 0, so that equal views compare equal."""

    buffer: Buffer
    dtype: torch.dtype
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    @staticmethod
    def of_constant(tensor: torch.Tensor) -> "View":
        storage = tensor.untyped_storage()
        return View.of(tensor, Buffer(storage.nbytes(), storage), int)

    @staticmethod
    def of(tensor: torch.Tensor, buffer: Buffer, size: Callable[[int], Size]) -> "View":
        shape = tensor.shape
        strides = (
            size(stride) if n > 1 else 0 for n, stride in zip(shape, tensor.stride(), strict=True)
        )
        offset = size(int(tensor.storage_offset()))
        return View(buffer, tensor.dtype, offset, tuple(map(size, shape)), tuple(strides))

    @property
    def has_token_dim(self) -> bool:
        return any(isinstance(size, NumTokens) for size in self.shape)

    @property
    def has_static_layout(self) -> bool:
        """Whether each element stays where it is when the row count changes."""
        return not any(isinstance(size, NumTokens) for size in (self.offset, *self.strides))

    def permuted(self, *dimensions: int | None) -> "View":
        """These dimensions in this order. None stands for a new one of size 1."""
        shape = tuple(1 if each is None else self.shape[each] for each in dimensions)
        strides = tuple(0 if each is None else self.strides[each] for each in dimensions)
        return View(self.buffer, self.dtype, self.offset, shape, strides)

    def describes(self, tensor: torch.Tensor, rows: int) -> bool:
        """Whether the tensor lies in its own storage as the view does in its buffer."""
        seen = View.of(tensor, self.buffer, int)
        shape = tuple(resolve(size, rows) for size in self.shape)
        strides = tuple(
            resolve(s, rows) * (n > 1) for s, n in zip(self.strides, shape, strict=True)
        )
        return seen == View(self.buffer, self.dtype, resolve(self.offset, rows), shape, strides)

    def tensor(self, rows: int, storage: torch.UntypedStorage, start: int = 0) -> torch.Tensor:
        """The view, with its buffer at byte `start` of `storage`."""
        shape = [resolve(size, rows) for size in self.shape]
        strides = [resolve(stride, rows) for stride in self.strides]
        offset = start // self.dtype.itemsize + resolve(self.offset, rows)
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, offset, shape, strides)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [map_leaves(change, each) for each in value]
    if isinstance(value, tuple):
        return tuple(map_leaves(change, each) for each in value)
    if isinstance(value, dict):
        return {key: map_leaves(change, each) for key, each in value.items()}
    if isinstance(value, ops.PackedWeight):
        return value.map_tensors(change)
    return change(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    elif isinstance(value, ops.PackedWeight):
        yield from value.tensors()
    else:
        yield value


def views_in(value: Any) -> list[View]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, View)]


@dataclass(eq=False)
class Node:
    op: Any  # A torch operator overload.
    args: tuple[Any, ...]  # With a View for each tensor, also within a PackedWeight.
    result: Any = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name: str = self.op.name()
        self.reads = views_in((self.args, self.kwargs))
        schema = self.op._schema.arguments
        given = {each.name: value for each, value in zip(schema, self.args, strict=False)}
        given |= self.kwargs
        self.mutates = views_in([given.get(each.name) for each in schema if each.is_write])
        read = {view.buffer for view in self.reads}
        self.creates = [view for view in views_in(self.result) if view.buffer not in read]

    @property
    def is_collective(self) -> bool:
        return self.op in _COLLECTIVES

    @property
    def is_pure(self) -> bool:
        """Whether its result is all that it does, and follows from its arguments alone."""
        random = torch.Tag.nondeterministic_seeded in self.op.tags
        known = self.op.namespace in ("aten", "piton") and not self.is_collective
        return known and self.result is not None and not self.mutates and not random

    def call(
        self, rows: int, tensor_of: Callable[[View], torch.Tensor]
    ) -> list[tuple[View, torch.Tensor]]:
        """Through torch. Returns what it has made, with the view that stands for each."""

        def bind(leaf: Any) -> Any:
            return tensor_of(leaf) if isinstance(leaf, View) else resolve(leaf, rows)

        args = ops.flatten_args(self.op, map_leaves(bind, self.args))
        result = self.op(*args, **map_leaves(bind, self.kwargs))
        results = zip(leaves(self.result), leaves(result), strict=True)
        return [(view, tensor) for view, tensor in results if view in self.creates]

    def run(self, rows: int, tensor_of: Callable[[View], torch.Tensor]) -> None:
        """Through torch, into the buffers of its results."""
        for view, tensor in self.call(rows, tensor_of):
            target = tensor_of(view)
            assert target.shape == tensor.shape, f"{self.name} left its plan"
            target.copy_(tensor)


class Graph:
    """Nodes in the order in which they run. A pass makes a new graph."""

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
        buffer = view.buffer
        held = buffer.storage is not None and not buffer.is_input
        return (
            held
            and buffer not in self.mutated
            and not view.has_token_dim
            and view.has_static_layout
        )

    def replaced(self, changes: Mapping[Node, Node | None]) -> "Graph":
        nodes = (changes.get(node, node) for node in self.nodes)
        return Graph([node for node in nodes if node], self.output)


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Where an operator on these runs. Scalars, indices and lengths may come from the host."""
    return next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))


def constant_value(view: View) -> torch.Tensor:
    """A constant's value."""
    assert view.buffer.storage is not None
    return view.tensor(0, view.buffer.storage)
