"""Records a plan's nodes as calls to the native entries."""

from collections.abc import Iterator
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch

from vllm_piton import ops
from vllm_piton.devices.cpu import collectives
from vllm_piton.devices.cpu._native import Program
from vllm_piton.devices.cpu.kernels import LAUNCHES
from vllm_piton.graph.ir import Node, Rows, View, held_tensor, leaves, map_leaves, resolve
from vllm_piton.graph.plan import Plan

aten = torch.ops.aten

_OPERATORS = MappingProxyType({operator.overload: launch for operator, launch in LAUNCHES.items()})
_COLLECTIVES = MappingProxyType({op.overload: each for op, each in collectives.LAUNCHES.items()})
# What padding is copied from, in any type. Programs point to it, so it must outlive them.
_ZEROS = torch.zeros(4 << 20, dtype=torch.uint8, device="cpu")
_ARITHMETIC = MappingProxyType(
    {
        **dict.fromkeys((aten.add.Tensor, aten.add_.Tensor), "add"),
        **dict.fromkeys((aten.sub.Tensor, aten.sub_.Tensor), "subtract"),
        **dict.fromkeys((aten.mul.Tensor, aten.mul_.Tensor), "multiply"),
        **dict.fromkeys((aten.div.Tensor, aten.div_.Tensor), "divide"),
    }
)


def record(node: Node, plan: Plan, program: Program, links: collectives.Links) -> None:
    """Raises ValueError, with the reason, if the node has no native form."""
    if any(isinstance(leaf, Rows) for leaf in leaves((node.args, node.kwargs))):
        raise ValueError("it takes the row count as a number")

    if node.op is ops.layer_written.overload:
        raise ValueError("it hands the layer to the cache transfer")

    def tensor(view: View) -> torch.Tensor:
        return plan.tensor(view, plan.capacity)

    def elementwise(out: View, operation: str, operands: list[View], scalar: float) -> None:
        views = _as_rows(out, *operands)
        _require_rows_first(*views)
        target, left, *right = map(tensor, views)
        program.elementwise(target, left, right[0] if right else None, scalar, operation)

    def arguments() -> Any:
        if node.op is not ops.broadcast.overload:
            _require_rows_first(*node.makes, *node.reads)
        return map_leaves(
            lambda x: tensor(x) if isinstance(x, View) else x, (*node.makes, *node.args)
        )

    if launch := _OPERATORS.get(node.op):
        launch(program, *arguments())
    elif launch := _COLLECTIVES.get(node.op):
        if node.args[-1] not in links:
            raise ValueError("its ranks share no memory")
        launch(program, links[node.args[-1]], *arguments())
    elif node.op is aten.embedding.default and not node.args[0].has_rows:
        table, ids = node.args[:2]
        out, ids = _without_ones(node.result), _without_ones(ids)
        _require_rows_first(out, ids, table)
        program.gather(tensor(out), tensor(ids), tensor(table))
    elif node.op is aten.cat.default:
        for place, part in _places(node.result, *node.args):
            elementwise(place, "copy", [part], 0)
    elif node.op is aten.constant_pad_nd.default:
        for place, part in _places(node.result, _parts_of_padding(*node.args), -1):
            elementwise(place, "copy", [part], 0)
    else:
        elementwise(node.result, *_elementwise_form(node, plan))


def _require_rows_first(*views: View) -> None:
    """A native call keeps its pointers and strides. Only its first dimension varies."""
    leading = {view.shape[0] for view in views if view.has_rows}
    elsewhere = any(isinstance(size, Rows) for view in views for size in view.shape[1:])
    if len(leading) != 1 or elsewhere or not all(view.is_fixed for view in views):
        raise ValueError("its tensors are not laid out row by row")


def _without_ones(view: View) -> View:
    return view.arranged(*(each for each, size in enumerate(view.shape) if size != 1))


def _parts_of_padding(x: View, sides: list[int], value: float = 0) -> list[View]:
    zeros = View.of_constant(_ZEROS.view(x.dtype))
    if (
        value
        or len(x.shape) != 2
        or len(sides) != 2
        or not 0 <= min(sides) <= max(sides) <= len(_ZEROS) // 8
    ):
        raise ValueError("Piton has no kernel for it")
    before, after = (
        [replace(zeros, shape=(x.shape[0], n), strides=(0, 1))] * (n > 0) for n in sides
    )
    return [*before, x, *after]


def _places(out: View, parts: list[View], dimension: int = 0) -> Iterator[tuple[View, View]]:
    """Where each part goes, when they are joined."""
    if isinstance(out.shape[dimension], Rows) or not out.is_fixed:
        raise ValueError("its tensors are not laid out row by row")
    offset = resolve(out.offset, 0)
    for part in parts:
        if len(part.shape) != len(out.shape):
            raise ValueError("Piton has no kernel for it")
        yield replace(out, offset=offset, shape=part.shape), part
        offset += resolve(part.shape[dimension], 0) * resolve(out.strides[dimension], 0)


def _elementwise_form(node: Node, plan: Plan) -> tuple[str, list[View], float]:
    """The operation, its one or two tensors, and the number that stands in for a second."""
    out = node.result
    if node.op in (aten._to_copy.default, aten.clone.default):
        return "copy", [node.args[0]], 0
    if node.op is aten.copy_.default and node.args[1].buffer is not out.buffer:
        return "copy", [node.args[1]], 0
    if node.op is aten.neg.default:
        return "multiply", [node.args[0]], -1
    if node.op not in _ARITHMETIC or node.kwargs or not isinstance(node.args[0], View):
        raise ValueError("Piton has no kernel for it")

    operation, (left, right) = _ARITHMETIC[node.op], node.args
    if left.dtype != out.dtype or out.dtype.is_complex:
        raise ValueError("it mixes types")
    if isinstance(right, View) and not right.shape and plan.graph.is_constant(right):
        right = held_tensor(right).item()
    if not isinstance(right, View):
        # torch scales by a number in float32, but rounds one that it adds to the tensor's type.
        exact = operation in ("multiply", "divide")
        return operation, [left], right if exact else torch.tensor(right, dtype=out.dtype).item()
    if right.dtype != out.dtype or (right.buffer is out.buffer and right != out):
        raise ValueError("it mixes types or overlaps itself")
    return operation, [left, right], 0


def _as_rows(out: View, *operands: View) -> list[View]:
    """The views broadcast to `out`, with their dimensions in the order of its memory."""
    rank = len(out.shape)
    order = sorted(
        (each for each in range(rank) if out.shape[each] != 1),
        key=lambda each: -resolve(out.strides[each], 1),
    )
    padding = [None] * (2 - len(order))
    return [
        replace(
            view, shape=out.shape, strides=(0,) * (rank - len(view.shape)) + view.strides
        ).arranged(*order, *padding)
        for view in (out, *operands)
    ]
