"""Lowers graph nodes to native kernel calls, which a `Program` records for replay."""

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
_COLLECTIVES = MappingProxyType({op.overload: launch for op, launch in COLLECTIVE_LAUNCHES.items()})
# The source of zero padding, in any dtype. Programs point to this tensor, so it must outlive them.
# `torch.zeros` would start a second OpenMP team, and with that OpenMP's threads stop spinning.
_ZEROS = torch.frombuffer(bytearray(4 << 20), dtype=torch.uint8)


def record(node: Node, plan: Plan, program: Program, links: collectives.Links) -> None:
    """Append the node's kernel calls to `program`, or raise ValueError with why it has none."""
    if any(isinstance(leaf, NumTokens) for leaf in leaves((node.args, node.kwargs))):
        raise ValueError("it takes the token count as a number")

    if node.op is ops.layer_written.overload:
        raise ValueError("it notifies the KV connector")

    def tensor(view: View) -> torch.Tensor:
        return plan.tensor(view, plan.capacity)

    def token_major(*views: View) -> list[torch.Tensor]:
        _require_tokens_first(*views)
        return list(map(tensor, views))

    def elementwise(out: View, operation: str, operands: list[View], scalar: float) -> None:
        target, left, *right = token_major(*pointwise.broadcast_in_memory_order(out, *operands))
        program.elementwise(target, left, right[0] if right else None, scalar, operation)

    def arguments() -> Any:
        if node.op is not ops.broadcast.overload:
            _require_tokens_first(*node.creates, *node.reads)
        return map_leaves(
            lambda x: tensor(x) if isinstance(x, View) else x, (*node.creates, *node.args)
        )

    if launch := _OPERATORS.get(node.op):
        launch(program, *arguments())
    elif launch := _COLLECTIVES.get(node.op):
        if node.args[-1] not in links:
            raise ValueError("its ranks share no memory")
        launch(program, links[node.args[-1]], *arguments())
    elif lookup := _table_and_ids(node):
        table = tensor(lookup[0])
        rows = _squeezed(node.result)
        rows = rows.permuted(0, None) if len(rows.shape) == 1 else rows
        out, ids = token_major(rows, _squeezed(lookup[1]))
        # The kernel only copies, so other dtypes can be viewed as floats.
        dtype = table.dtype if table.is_floating_point() or table.itemsize < 4 else torch.float32
        program.gather(out.view(dtype), ids, table.view(dtype))
    elif node.op is aten.cat.default:
        for destination, part in _cat_destinations(node.result, *node.args):
            elementwise(destination, "copy", [part], 0)
    elif node.op is aten.constant_pad_nd.default:
        for destination, part in _cat_destinations(node.result, _parts_of_padding(*node.args), -1):
            elementwise(destination, "copy", [part], 0)
    elif node.op is aten.zeros_like.default and len(shape := node.result.shape) == 2:
        elementwise(node.result, "copy", [_zeros(node.result, resolve(shape[1], 1))], 0)
    elif name := pointwise.ACTIVATIONS.get(node.op.overloadpacket):
        out, x = token_major(*pointwise.broadcast_in_memory_order(node.result, node.args[0]))
        program.activation(out, x, name)
    elif _is_on_integers(node):
        out, left, *right = token_major(*map(_squeezed, (node.result, *node.reads)))
        name, scalar = pointwise.ON_INTEGERS[node.op.overloadpacket], 0 if right else node.args[1]
        program.integer_elementwise(out, left, right[0] if right else None, scalar, name)
    else:
        for call in pointwise.elementwise_calls(node, plan.graph):
            elementwise(node.result, *call)


def _table_and_ids(node: Node) -> tuple[View, View] | None:
    """Return the operands of a lookup of rows: an embedding, or `weight[ids]`."""
    if node.op is aten.embedding.default:
        table, ids = node.args[:2]
    elif node.op is aten.index.Tensor and len(node.args[1]) == 1 and len(node.args[0].shape) == 2:
        table, (ids,) = node.args
        if table.has_token_dim or not table.dtype.is_floating_point:
            return None
    else:
        return None
    return (table, ids) if table.has_static_layout else None


def _is_on_integers(node: Node) -> bool:
    is_known = node.op.overloadpacket in pointwise.ON_INTEGERS and len(node.args) == 2
    return is_known and not node.kwargs and node.result.dtype == torch.int64


def _require_tokens_first(*views: View) -> None:
    """Raise ValueError unless only the first dimension varies: a call's strides are fixed."""
    leading = {view.shape[0] for view in views if view.has_token_dim}
    elsewhere = any(isinstance(size, NumTokens) for view in views for size in view.shape[1:])
    if len(leading) != 1 or elsewhere or not all(view.has_static_layout for view in views):
        raise ValueError("its tensors do not have tokens as their first dimension")


def _squeezed(view: View) -> View:
    return view.permuted(*(dim for dim, size in enumerate(view.shape) if size != 1))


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


def _cat_destinations(
    out: View, parts: list[View], dimension: int = 0
) -> Iterator[tuple[View, View]]:
    """Yield (destination in `out`, part) for each part of a concatenation."""
    if isinstance(out.shape[dimension], NumTokens) or not out.has_static_layout:
        raise ValueError("its tensors do not have tokens as their first dimension")
    offset = resolve(out.offset, 0)
    for part in parts:
        if len(part.shape) != len(out.shape):
            raise ValueError("Piton has no kernel for it")
        yield replace(out, offset=offset, shape=part.shape), part
        offset += resolve(part.shape[dimension], 0) * resolve(out.strides[dimension], 0)
