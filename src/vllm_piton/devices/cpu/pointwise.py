"""Maps torch's elementwise operators to calls of the native `elementwise` kernel."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from vllm_piton.graph.ir import Graph, Node, View, constant_value, resolve

aten = torch.ops.aten


def _by_packet(**packets: tuple[Any, ...]) -> MappingProxyType[Any, str]:
    return MappingProxyType({packet: name for name, group in packets.items() for packet in group})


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
# The native activations differ from torch's in the last bits of a float32.
ACTIVATIONS = _by_packet(sigmoid=(aten.sigmoid,), silu=(aten.silu,), tanh=(aten.tanh,))


class ElementwiseCall(NamedTuple):
    """One call of the native `elementwise` kernel."""

    operation: str
    operands: list[View]
    # The second operand, if `operands` has only one.
    scalar: float = 0


def elementwise_calls(node: Node, graph: Graph) -> list[ElementwiseCall]:
    """Return the calls that compute the node's result, or raise ValueError with why none do."""
    out, (first, *rest) = node.result, node.args or (None,)
    if node.op in (aten._to_copy.default, aten.clone.default):
        return [ElementwiseCall("copy", [first])]
    if node.op is aten.copy_.default and rest[0].buffer is not out.buffer:
        return [ElementwiseCall("copy", rest[:1])]
    if node.op is aten.neg.default:
        return [ElementwiseCall("multiply", [first], -1)]
    if node.op is aten.relu.default:
        return [ElementwiseCall("maximum", [first], 0)]
    if node.op is aten.pow.Tensor_Scalar and rest == [2]:
        return [ElementwiseCall("multiply", [first, first])]
    if node.op is aten.clamp.default:
        bounds = [
            bound
            for bound in zip(("maximum", "minimum"), rest, strict=False)
            if bound[1] is not None
        ]
        return [
            ElementwiseCall(name, [out if index else first], x)
            for index, (name, x) in enumerate(bounds)
        ]
    operation = _ARITHMETIC.get(node.op.overloadpacket)
    if not operation or node.kwargs or len(rest) != 1 or not isinstance(first, View):
        raise ValueError("Piton has no kernel for it")
    return [_arithmetic(operation, out, first, rest[0], graph)]


def _arithmetic(operation: str, out: View, left: View, right: Any, graph: Graph) -> ElementwiseCall:
    if isinstance(right, View) and not right.shape and graph.is_constant(right):
        right = constant_value(right).item()
    operands = [view for view in (left, right) if isinstance(view, View)]
    if not all(view.dtype.is_floating_point for view in (out, *operands)):
        raise ValueError("its operands are not floats")
    if not isinstance(right, View):
        # torch multiplies by a Python number in float32, but rounds one that it adds to the
        # tensor's dtype.
        exact = operation in ("multiply", "divide")
        return ElementwiseCall(
            operation, [left], right if exact else torch.tensor(right, dtype=out.dtype).item()
        )
    if not (left.shape and right.shape):
        raise ValueError("torch rounds a zero-dimensional operand differently")
    if right.buffer is out.buffer and right != out:
        raise ValueError("its result overlaps an operand")
    # The kernel can broadcast only its second operand along the last dimension.
    swaps = operation in ("add", "multiply") and left.shape[-1:] == (1,)
    return ElementwiseCall(operation, operands[::-1] if swaps else operands)


def broadcast_in_memory_order(out: View, *operands: View) -> list[View]:
    """Return `out` and the operands broadcast to it, with dimensions in `out`'s memory order."""
    ndim = len(out.shape)
    order = sorted(
        (dim for dim in range(ndim) if out.shape[dim] != 1),
        key=lambda dim: -resolve(out.strides[dim], 1),
    )
    padding = [None] * (2 - len(order))
    views = [
        replace(
            view, shape=out.shape, strides=(0,) * (ndim - len(view.shape)) + view.strides
        ).permuted(*order, *padding)
        for view in (out, *operands)
    ]
    if len(views) == 3 and views[2].strides[-1] == 0:
        views[2] = replace(views[2], shape=(*views[2].shape[:-1], 1))
    return views
