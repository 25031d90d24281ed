"""Recognises rotary embedding in the bare operators that transformers writes it with.

x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin      for x of [1, heads, rows, width]
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from vllm_piton import ops
from vllm_piton.graph.ir import Node, NumTokens, View, constant_value, resolve
from vllm_piton.graph.patterns import Matcher

aten = torch.ops.aten


class _Rotation(NamedTuple):
    add: Node
    x: View  # [rows, heads, width], and so is `out`.
    out: View
    positions: View
    cos_sin: View


def rotary_from_parts(match: Matcher, node: Node) -> dict[Node, Node | None] | None:
    """Pairs the rotation that ends at `node` with the next one: a query's with its key's."""
    if not (query := _rotation(match, node)):
        return None
    later = (
        each for each in match.graph.nodes[match.graph.order[node] + 1 :] if each.op is node.op
    )
    key = _rotation(match, next(later, node))
    if (
        not key
        or key.add is node
        or (key.positions, key.cos_sin) != (query.positions, query.cos_sin)
    ):
        return None
    if not match.can_wait((query.x, key.x, key.positions), query.out, until=key.add):
        return None
    arguments = query.x, key.x, key.positions, key.cos_sin, False
    return {node: None, key.add: Node(ops.rotary.overload, arguments, (query.out, key.out))}


def _whole(match: Matcher, view: View, op: object) -> Node | None:
    node = match.creator(view, op)
    return node if node and node.result == view and not node.kwargs else None


def _rotation(match: Matcher, add: Node) -> _Rotation | None:
    if add.op is not aten.add.Tensor or add.kwargs:
        return None
    straight, crossed = (_whole(match, term, aten.mul.Tensor) for term in add.args)
    if not straight or not crossed or len(straight.reads) != 2 or len(crossed.reads) != 2:
        return None
    (x, cos), (swapped, sin) = straight.args, crossed.args
    if x.shape != add.result.shape or len(x.shape) != 4 or x.shape[0] != 1:
        return None
    if not isinstance(x.shape[2], NumTokens):
        return None
    if not _swaps_halves(match, swapped, x) or any(each.dtype != x.dtype for each in (cos, sin)):
        return None

    _, heads, _, width = x.shape
    out = add.result.permuted(2, 1, 3)
    if out.strides != (heads * width, width if heads != 1 else 0, 1):
        return None
    found = _in_two_tables(match, cos, sin, width) or _in_one_table(match, cos, sin, width)
    return _Rotation(add, x.permuted(2, 1, 3), out, *found) if found else None


def _in_two_tables(match: Matcher, cos: View, sin: View, width: int) -> tuple[View, View] | None:
    """The positions and one joined table, if `cos` and `sin` come from two constant tables."""
    lookups = [_lookup(match, each, width) for each in (cos, sin)]
    if not all(lookups):
        return None
    (cos_table, positions), (sin_table, same) = (each.args for each in lookups if each)
    if (tables := (cos_table, sin_table)) not in match.derived:
        match.derived[tables] = _cos_sin(*map(constant_value, tables))
    if positions != same or not (cos_sin := match.derived[tables]):
        return None
    return positions, cos_sin


def _in_one_table(match: Matcher, cos: View, sin: View, width: int) -> tuple[View, View] | None:
    """The indices and the table, if `cos` and `sin` each repeat one half of a row of it.

    That table is used as it is, so it may change between steps.
    """
    halves = []
    for view in (cos, sin):
        cat = match.creator(view, aten.cat.default)
        if not cat or cat.args[1:] != (1,) or len(cat.result.shape) != 2:
            return None
        if view != cat.result.permuted(None, None, 0, 1) or cat.args[0] != [cat.args[0][0]] * 2:
            return None
        halves.append(cat.args[0][0])
    node = match.creator(halves[0], aten.embedding.default)
    if not node or len(node.args) != 2 or node.result.shape[1:] != (width,):
        return None
    table, indices = node.args
    first = replace(node.result, shape=(node.result.shape[0], width // 2))
    is_held = table.buffer.storage is not None and table.buffer not in match.graph.mutated
    return (
        (indices, table)
        if is_held and halves == [first, replace(first, offset=width // 2)]
        else None
    )


def _swaps_halves(match: Matcher, swapped: View, x: View) -> bool:
    width = x.shape[-1]
    if not x.has_static_layout or not isinstance(width, int) or width % 2 or x.strides[-1] != 1:
        return False
    cat = _whole(match, swapped, aten.cat.default)
    if not cat or cat.args[1:] not in ((-1,), (3,)) or len(cat.args[0]) != 2:
        return False
    first = replace(x, shape=(*x.shape[:-1], width // 2))
    second = replace(first, offset=resolve(x.offset, 0) + width // 2)
    negation = _whole(match, cat.args[0][0], aten.neg.default)
    return bool(negation and negation.args == (second,) and cat.args[0][1] == first)


def _lookup(match: Matcher, view: View, width: int) -> Node | None:
    """The look-up in a constant table that `view` broadcasts over the heads."""
    node = match.creator(view, aten.embedding.default)
    if not node or len(node.args) != 2 or not match.graph.is_constant(node.args[0]):
        return None
    whole = node.result
    fits = (
        whole.has_token_dim
        and whole.shape[1:] == (width,)
        and view == whole.permuted(None, None, 0, 1)
    )
    return node if fits else None


def _cos_sin(cos: torch.Tensor, sin: torch.Tensor) -> View | None:
    halves = [table.chunk(2, dim=-1) for table in (cos, sin)]
    if cos.shape != sin.shape or not all(torch.equal(*pair) for pair in halves):
        return None
    return View.of_constant(torch.cat([first for first, _ in halves], dim=-1))
