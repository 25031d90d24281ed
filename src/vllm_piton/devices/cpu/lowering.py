"""Records a plan's nodes as calls to the native entries."""

from collections.abc import Iterator
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch

from vllm_piton import ops
from vllm_piton.devices.cpu import collectives, pointwise
from vllm_piton.devices.cpu._native import Program
from vllm_piton.devices.cpu.kernels import COLLECTIVE_LAUNCHES, LAUNCHES
from vllm_piton.graph.ir import Node, NumTokens, View, leaves, map_leaves, resolve
from vllm_piton.graph.plan import Plan

aten = torch.ops.aten

_OPERATORS = MappingProxyType({operator.overload: launch for operator, launch in LAUNCHES.items()})
_COLLECTIVES = MappingProxyType({op.overload: each for op, each in COLLECTIVE_LAUNCHES.items()})
# What padding is copied from, in any type. Programs point to it, so it must outlive them.
_ZEROS = torch.zeros(4 << 20, dtype=torch.uint8, device="cpu")


def record(node: Node, plan: Plan, program: Program, links: collectives.Links) -> None:
    """Raises ValueError, with the reason, if the node has no native form."""
    if any(isinstance(leaf, NumTokens) for leaf in leaves((node.args, node.kwargs))):
        raise ValueError("it takes the row count as a number")

    if node.op is ops.layer_written.overload:
        raise ValueError("it hands the layer to the cache transfer")

    def tensor(view: View) -> torch.Tensor:
        return plan.tensor(view, plan.capacity)

    def by_rows(*views: View) -> list[torch.Tensor]:
        _require_rows_first(*views)
        return list(map(tensor, views))

    def elementwise(out: View, operation: str, operands: list[View], scalar: float) -> None:
        target, left, *right = by_rows(*pointwise.as_rows(out, *operands))
        program.elementwise(target, left, right[0] if right else None, scalar, operation)

    def arguments() -> Any:
        if node.op is not ops.broadcast.overload:
            _require_rows_first(*node.creates, *node.reads)
        return map_leaves(
            lambda x: tensor(x) if isinstance(x, View) else x, (*node.creates, *node.args)
        )

    if launch := _OPERATORS.get(node.op):
        launch(program, *arguments())
    elif launch := _COLLECTIVES.get(node.op):
        if node.args[-1] not in links:
            raise ValueError("its ranks share no memory")
        launch(program, links[node.args[-1]], *arguments())
    elif node.op is aten.embedding.default and node.args[0].has_static_layout:
        table, ids = node.args[:2]
        out, ids = by_rows(_without_ones(node.result), _without_ones(ids))
        table = tensor(table)
        # The kernel only copies, so other types can pass for floats.
        kind = table.dtype if table.is_floating_point() or table.itemsize < 4 else torch.float32
        program.gather(out.view(kind), ids, table.view(kind))
    elif node.op is aten.cat.default:
        for place, part in _places(node.result, *node.args):
            elementwise(place, "copy", [part], 0)
    elif node.op is aten.constant_pad_nd.default:
        for place, part in _places(node.result, _parts_of_padding(*node.args), -1):
            elementwise(place, "copy", [part], 0)
    elif node.op is aten.zeros_like.default and len(shape := node.result.shape) == 2:
        elementwise(node.result, "copy", [_zeros(node.result, resolve(shape[1], 1))], 0)
    elif name := pointwise.ACTIVATIONS.get(node.op.overloadpacket):
        out, x = by_rows(*pointwise.as_rows(node.result, node.args[0]))
        program.activation(out, x, name)
    elif _is_on_integers(node):
        out, left, *right = by_rows(*map(_without_ones, (node.result, *node.reads)))
        name, scalar = pointwise.ON_INTEGERS[node.op.overloadpacket], 0 if right else node.args[1]
        program.integer_elementwise(out, left, right[0] if right else None, scalar, name)
    else:
        for form in pointwise.forms_of(node, plan.graph):
            elementwise(node.result, *form)


def _is_on_integers(node: Node) -> bool:
    is_known = node.op.overloadpacket in pointwise.ON_INTEGERS and len(node.args) == 2
    return is_known and not node.kwargs and node.result.dtype == torch.int64


def _require_rows_first(*views: View) -> None:
    """A native call keeps its pointers and strides. Only its first dimension varies."""
    leading = {view.shape[0] for view in views if view.has_token_dim}
    elsewhere = any(isinstance(size, NumTokens) for view in views for size in view.shape[1:])
    if len(leading) != 1 or elsewhere or not all(view.has_static_layout for view in views):
        raise ValueError("its tensors are not laid out row by row")


def _without_ones(view: View) -> View:
    return view.permuted(*(each for each, size in enumerate(view.shape) if size != 1))


def _zeros(like: View, width: int) -> View:
    if not 0 <= width <= len(_ZEROS) // 8:
        raise ValueError("Piton has no kernel for it")
    zeros = View.of_constant(_ZEROS.view(like.dtype))
    return replace(zeros, shape=(like.shape[0], width), strides=(0, 1))


def _parts_of_padding(x: View, sides: list[int], value: float = 0) -> list[View]:
    if value or len(x.shape) != 2 or len(sides) != 2:
        raise ValueError("Piton has no kernel for it")
    before, after = ([_zeros(x, width)] * (width > 0) for width in sides)
    return [*before, x, *after]


def _places(out: View, parts: list[View], dimension: int = 0) -> Iterator[tuple[View, View]]:
    """Where each part goes, when they are joined."""
    if isinstance(out.shape[dimension], NumTokens) or not out.has_static_layout:
        raise ValueError("its tensors are not laid out row by row")
    offset = resolve(out.offset, 0)
    for part in parts:
        if len(part.shape) != len(out.shape):
            raise ValueError("Piton has no kernel for it")
        yield replace(out, offset=offset, shape=part.shape), part
        offset += resolve(part.shape[dimension], 0) * resolve(out.strides[dimension], 0)
