"""Finds a graph's tail: the nodes after its last KV write, in which no token affects another.

A prefill needs the tail only for the tokens whose logits are wanted. It is all of the last layer
but its QKV projection.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_piton import ops
from vllm_piton.graph.ir import Buffer, Graph, Node, NumTokens, View, resolve


class Tail(NamedTuple):
    """The index of a tail's first node, and what it reads and leaves, as rows of bytes by token."""

    start: int
    inputs: list[View]
    output: View
    # If the tail begins with paged attention: the input that says which request has which tokens.
    query_start_loc: View | None


def _rows_of(buffer: Buffer) -> View:
    row_bytes = resolve(buffer.nbytes, 1)
    return View(buffer, torch.uint8, 0, (NumTokens(), row_bytes), (row_bytes, 1))


def _stays_in_rows(view: View) -> bool:
    """Return whether a temporary's view gives each token only that token's row of the buffer."""
    buffer, (count, *sizes) = view.buffer, view.shape or (0,)
    if buffer.storage is not None or not view.has_static_layout:
        return False
    if not (isinstance(count, NumTokens) and isinstance(buffer.nbytes, NumTokens)):
        return False
    if any(isinstance(size, NumTokens) for size in sizes):
        return False
    offset, stride, *strides = (resolve(x, 1) for x in (view.offset, *view.strides))
    last = offset + sum((resolve(n, 1) - 1) * s for n, s in zip(sizes, strides, strict=True))
    return last < stride and stride * count.multiple * view.dtype.itemsize == buffer.nbytes.multiple


def find_tail(graph: Graph, is_per_token: Callable[[Node], bool]) -> Tail | None:
    """Return the longest tail of nodes that read nothing but constants and their tokens' rows.

    `is_per_token` must be false for a node that can mix tokens without reading a step's input.
    """

    def belongs(node: Node) -> bool:
        views = (x for x in (*node.reads, *node.creates) if not graph.is_constant(x))
        return is_per_token(node) and not node.is_collective and all(map(_stays_in_rows, views))

    start = len(graph.nodes)
    while start and belongs(graph.nodes[start - 1]):
        start -= 1
    nodes = graph.nodes[start:]
    created = {view.buffer for node in nodes for view in node.creates}
    if graph.output.buffer not in created or not _stays_in_rows(graph.output):
        return None
    read = [x for node in nodes for x in node.reads if not graph.is_constant(x)]
    query_start_loc = None
    if start and (last := graph.nodes[start - 1]).op is ops.paged_attention.overload:
        args = last.named_args
        by_token = [args["out"], args["query"]]
        if args["log_sum_exp"] is None and all(map(_stays_in_rows, by_token)):
            start, read, query_start_loc = start - 1, read + by_token, args["query_start_loc"]
    buffers = dict.fromkeys(view.buffer for view in read)
    inputs = [_rows_of(buffer) for buffer in buffers if buffer not in created]
    return Tail(start, inputs, _rows_of(graph.output.buffer), query_start_loc)
