"""RoPE fusion: recognizes rotary embedding in the aten operators that transformers uses.

The pattern is x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin, where x is [1, num_heads,
num_tokens, head_size].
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
    x: View  # [num_tokens, num_heads, head_size], and so is `out`.
    out: View
    positions: View
    cos_sin: View


def rotary_from_parts(match: Matcher, node: Node) -> dict[Node, Node | None] | None:
    """Fuse the query's RoPE that ends at `node`, and the key's after it, into `ops.rotary`."""
    if not (query := _rotation(match, node)):
        return None
    later = (
        candidate
        for candidate in match.graph.nodes[match.graph.order[node] + 1 :]
        if candidate.op is node.op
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


def _exact_creator(match: Matcher, view: View, op: object) -> Node | None:
    """Return the node of `op` whose entire result is `view`, if it has no keyword arguments."""
    node = match.creator(view, op)
    return node if node and node.result == view and not node.kwargs else None


def _rotation(match: Matcher, add: Node) -> _Rotation | None:
    """Match the RoPE pattern that ends at the node `add`."""
    if add.op is not aten.add.Tensor or add.kwargs:
        return None
    straight, crossed = (_exact_creator(match, term, aten.mul.Tensor) for term in add.args)
    if not straight or not crossed or len(straight.reads) != 2 or len(crossed.reads) != 2:
        return None
    (x, cos), (swapped, sin) = straight.args, crossed.args
    if x.shape != add.result.shape or len(x.shape) != 4 or x.shape[0] != 1:
        return None
    if not isinstance(x.shape[2], NumTokens):
        return None
    if not _swaps_halves(match, swapped, x) or any(
        factor.dtype != x.dtype for factor in (cos, sin)
    ):
        return None

    _, num_heads, _, head_size = x.shape
    out = add.result.permuted(2, 1, 3)
    if out.strides != (num_heads * head_size, head_size if num_heads != 1 else 0, 1):
        return None
    lookup = _in_two_tables(match, cos, sin, head_size) or _in_one_table(match, cos, sin, head_size)
    return _Rotation(add, x.permuted(2, 1, 3), out, *lookup) if lookup else None


def _in_two_tables(
    match: Matcher, cos: View, sin: View, head_size: int
) -> tuple[View, View] | None:
    """Return the positions and a joint table, if `cos` and `sin` come from two constant tables."""
    lookups = [_lookup(match, view, head_size) for view in (cos, sin)]
    if not all(lookups):
        return None
    (cos_table, positions), (sin_table, sin_positions) = (
        lookup.args for lookup in lookups if lookup
    )
    if (tables := (cos_table, sin_table)) not in match.derived:
        match.derived[tables] = _cos_sin(*map(constant_value, tables))
    if positions != sin_positions or not (cos_sin := match.derived[tables]):
        return None
    return positions, cos_sin


def _in_one_table(match: Matcher, cos: View, sin: View, head_size: int) -> tuple[View, View] | None:
    """Return the indices and the table, if `cos` and `sin` each repeat half of one table's row.

    That table is not copied, so it may change between steps.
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
    if not node or len(node.args) != 2 or node.result.shape[1:] != (head_size,):
        return None
    table, indices = node.args
    first = replace(node.result, shape=(node.result.shape[0], head_size // 2))
    is_persistent = table.buffer.storage is not None and table.buffer not in match.graph.mutated
    return (
        (indices, table)
        if is_persistent and halves == [first, replace(first, offset=head_size // 2)]
        else None
    )


def _swaps_halves(match: Matcher, swapped: View, x: View) -> bool:
    """Return whether `swapped` is transformers' `rotate_half` of x."""
    head_size = x.shape[-1]
    if (
        not x.has_static_layout
        or not isinstance(head_size, int)
        or head_size % 2
        or x.strides[-1] != 1
    ):
        return False
    cat = _exact_creator(match, swapped, aten.cat.default)
    if not cat or cat.args[1:] not in ((-1,), (3,)) or len(cat.args[0]) != 2:
        return False
    first = replace(x, shape=(*x.shape[:-1], head_size // 2))
    second = replace(first, offset=resolve(x.offset, 0) + head_size // 2)
    negation = _exact_creator(match, cat.args[0][0], aten.neg.default)
    return bool(negation and negation.args == (second,) and cat.args[0][1] == first)


def _lookup(match: Matcher, view: View, head_size: int) -> Node | None:
    """Return the lookup in a constant table that `view` broadcasts over the heads."""
    node = match.creator(view, aten.embedding.default)
    if not node or len(node.args) != 2 or not match.graph.is_constant(node.args[0]):
        return None
    whole = node.result
    fits = (
        whole.has_token_dim
        and whole.shape[1:] == (head_size,)
        and view == whole.permuted(None, None, 0, 1)
    )
    return node if fits else None


def _cos_sin(cos: torch.Tensor, sin: torch.Tensor) -> View | None:
    """Join two tables into `ops.rotary`'s `cos_sin`, if each has two equal halves."""
    halves = [table.chunk(2, dim=-1) for table in (cos, sin)]
    if cos.shape != sin.shape or not all(torch.equal(*pair) for pair in halves):
        return None
    return View.of_constant(torch.cat([first for first, _ in halves], dim=-1))
