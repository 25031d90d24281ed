"""torch's own operators on single elements, in the terms of the native entries."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from vllm_piton.graph.ir import Graph, Node, View, constant_value, resolve

aten = torch.ops.aten


def _by_packet(**packets: tuple[Any, ...]) -> MappingProxyType[Any, str]:
    return MappingProxyType({each: name for name, own in packets.items() for each in own})


_ARITHMETIC = _by_packet(
    add=(aten.add, aten.add_),
    subtract=(aten.sub, aten.sub_),
    multiply=(aten.mul, aten.mul_),
    divide=(aten.div, aten.div_),
)
ON_INTEGERS = _by_packet(
    add=(aten.add, aten.add_),
    left=(aten.__lshift__,),
    right=(aten.__rshift__,),
    **{"and": (aten.bitwise_and, aten.bitwise_and_), "or": (aten.bitwise_or, aten.bitwise_or_)},
)
# These differ from torch's in the last places of a float32.
ACTIVATIONS = _by_packet(sigmoid=(aten.sigmoid,), silu=(aten.silu,), tanh=(aten.tanh,))


class Form(NamedTuple):
    operation: str
    operands: list[View]
    # Stands in for a second operand.
    scalar: float = 0


def forms_of(node: Node, graph: Graph) -> list[Form]:
    """The calls that make its result. Raises ValueError, with the reason, if there are none."""
    out, (first, *rest) = node.result, node.args or (None,)
    if node.op in (aten._to_copy.default, aten.clone.default):
        return [Form("copy", [first])]
    if node.op is aten.copy_.default and rest[0].buffer is not out.buffer:
        return [Form("copy", rest[:1])]
    if node.op is aten.neg.default:
        return [Form("multiply", [first], -1)]
    if node.op is aten.relu.default:
        return [Form("maximum", [first], 0)]
    if node.op is aten.pow.Tensor_Scalar and rest == [2]:
        return [Form("multiply", [first, first])]
    if node.op is aten.clamp.default:
        bounds = [
            each for each in zip(("maximum", "minimum"), rest, strict=False) if each[1] is not None
        ]
        return [Form(name, [out if nth else first], x) for nth, (name, x) in enumerate(bounds)]
    operation = _ARITHMETIC.get(node.op.overloadpacket)
    if not operation or node.kwargs or len(rest) != 1 or not isinstance(first, View):
        raise ValueError("Piton has no kernel for it")
    return [_arithmetic(operation, out, first, rest[0], graph)]


def _arithmetic(operation: str, out: View, left: View, right: Any, graph: Graph) -> Form:
    if isinstance(right, View) and not right.shape and graph.is_constant(right):
        right = constant_value(right).item()
    operands = [each for each in (left, right) if isinstance(each, View)]
    if not all(each.dtype.is_floating_point for each in (out, *operands)):
        raise ValueError("it is not on floats")
    if not isinstance(right, View):
        # torch scales by a number in float32, but rounds one that it adds to the tensor's type.
        exact = operation in ("multiply", "divide")
        return Form(
            operation, [left], right if exact else torch.tensor(right, dtype=out.dtype).item()
        )
    if not (left.shape and right.shape):
        raise ValueError("torch rounds a tensor of one number in a way of its own")
    if right.buffer is out.buffer and right != out:
        raise ValueError("it overlaps itself")
    # Only the second can be repeated along a row.
    swaps = operation in ("add", "multiply") and left.shape[-1:] == (1,)
    return Form(operation, operands[::-1] if swaps else operands)


def as_rows(out: View, *operands: View) -> list[View]:
    """The views broadcast to `out`, with their dimensions in the order of its memory."""
    rank = len(out.shape)
    order = sorted(
        (each for each in range(rank) if out.shape[each] != 1),
        key=lambda each: -resolve(out.strides[each], 1),
    )
    padding = [None] * (2 - len(order))
    views = [
        replace(
            view, shape=out.shape, strides=(0,) * (rank - len(view.shape)) + view.strides
        ).permuted(*order, *padding)
        for view in (out, *operands)
    ]
    if len(views) == 3 and views[2].strides[-1] == 0:
        views[2] = replace(views[2], shape=(*views[2].shape[:-1], 1))
    return views
