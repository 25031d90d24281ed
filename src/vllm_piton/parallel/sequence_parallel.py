"""Sequence parallelism, as a pass over a graph whose unit is one row for each rank.

An all-reduce is a reduce-scatter and an all-gather. The pass puts the second half off for as long
as the nodes that follow take each row alone, so each rank computes only its own rows of those.
"""

from collections.abc import Container
from dataclasses import astuple, dataclass, replace
from math import prod
from typing import Any

import torch

from vllm_piton import ops
from vllm_piton.graph.ir import (
    Buffer,
    Graph,
    Node,
    NumTokens,
    View,
    constant_value,
    leaves,
    map_leaves,
    resolve,
)
from vllm_piton.parallel.group import Group

aten = torch.ops.aten
_TOKENWISE_OPS = (
    *(aten._to_copy.default, aten.clone.default, ops.moe_route.overload, ops.activation.overload),
    *(ops.rms_norm.overload, ops.add_rms_norm.overload, ops.layer_norm.overload),
)
# What is added to a value that all ranks agree on is such a value too.
_SUMS = (aten.add.Tensor, ops.add_rms_norm.overload)
_SCALINGS = (aten.mul.Tensor, aten.mul_.Tensor)


@dataclass
class _Shard:
    """This rank's rows of a buffer."""

    buffer: Buffer
    dtype: torch.dtype
    # Whether the other rows are zeros, and not the other ranks' shards.
    zero_padded: bool = False
    # Whether the whole buffer has been filled too.
    is_restored: bool = False

    @property
    def view(self) -> View:
        width = resolve(self.buffer.nbytes, 1) // self.dtype.itemsize
        return _dense(self.buffer, self.dtype, width)


def _dense(buffer: Buffer, dtype: torch.dtype, *sizes: int) -> View:
    strides = (prod(sizes[i + 1 :]) * (size > 1) for i, size in enumerate(sizes))
    return View(buffer, dtype, 0, (NumTokens(), *sizes), (prod(sizes), *strides))


def _token_dim(view: View, multiple: int) -> int | None:
    along = [i for i, size in enumerate(view.shape) if isinstance(size, NumTokens)]
    fits = (
        view.has_static_layout and len(along) == 1 and view.shape[along[0]] == NumTokens(multiple)
    )
    return along[0] if fits else None


def _is_whole(view: View, multiple: int) -> bool:
    """Whether it is all of a temporary, row after row."""
    if (along := _token_dim(view, multiple)) is None:
        return False
    width = prod(size for size in view.shape if isinstance(size, int))
    nbytes = NumTokens(multiple * width * view.dtype.itemsize)
    return (view.offset, view.strides[along], view.buffer.nbytes) == (0, width, nbytes)


class _Pass:
    def __init__(self, graph: Graph, group: Group, replicated: Container[int]) -> None:
        self._graph, self._group, self._replicated = graph, group, replicated
        self._shards: dict[Buffer, _Shard] = {}
        self._nodes: list[Node] = []

    def run(self) -> Graph:
        for node in self._graph.nodes:
            if not (self._splits(node) or self._runs_on_shards(node)):
                self._keep(node)
        self._restore(self._graph.output.buffer)
        return Graph(self._nodes, self._graph.output)

    def _splits(self, node: Node) -> bool:
        """The nodes after which the ranks have shards."""
        size, name = self._group.size, self._group.name
        if node.op is ops.all_reduce.overload and node.args[1] == name:
            return self._splits_reduction(node.args[0], node.result)
        gathers = node.op is ops.all_gather.overload and node.args[2] == name
        if not gathers and node.op is not aten.constant_pad_nd.default:
            return False
        x = node.args[0]
        if (
            not _is_whole(x, 1)
            or len(x.shape) != 2
            or self._graph.readers[x.buffer][-1] is not node
        ):
            return False
        before, after = self._group.rank * x.shape[1], (size - 1 - self._group.rank) * x.shape[1]
        if not gathers and (node.args[1] != [before, after] or any(node.args[2:])):
            return False
        self._shards[node.result.buffer] = _Shard(x.buffer, x.dtype, zero_padded=not gathers)
        return True

    def _splits_reduction(self, x: View, total: View) -> bool:
        size, shard = self._group.size, self._shards.get(x.buffer)
        if not _is_whole(x, size):
            return False
        if shard and shard.zero_padded and self._graph.readers[x.buffer][-1].result == total:
            self._shards[total.buffer] = _Shard(shard.buffer, x.dtype)
            return True
        self._restore(x.buffer)
        own = self._new_shard(total).view
        dealt = _dense(x.buffer, x.dtype, size, resolve(own.shape[1], 0))
        self._nodes.append(Node(ops.reduce_scatter.overload, (dealt, self._group.name), own))
        return True

    def _runs_on_shards(self, node: Node) -> bool:
        varying = [view for view in node.reads if view.has_token_dim]
        shards = [self._shards.get(view.buffer) for view in varying]
        held = [(view, shard) for view, shard in zip(varying, shards, strict=True) if shard]
        if not self._is_tokenwise(node) or not held:
            return False
        if not all(_is_whole(view, self._group.size) for view, _ in held):
            return False
        if among_zeros := any(shard.zero_padded for _, shard in held):
            keeps_zeros = (node.op, len(node.reads)) in (
                (aten.add.Tensor, 2),
                *((each, 1) for each in _SCALINGS),
            )
            if not keeps_zeros or not all(shard and shard.zero_padded for shard in shards):
                return False
        elif (None in shards and node.op not in _SUMS) or all(
            self._is_needed_whole(view.buffer) for view, _ in held
        ):
            return False
        changed = [self._shards.get(view.buffer) for view in node.mutates]
        if not all(shard and not shard.is_restored for shard in changed):
            return False
        for view in node.creates:
            self._new_shard(view).zero_padded = among_zeros
        self._nodes.append(self._with_views(node, self._local_view))
        return True

    def _is_tokenwise(self, node: Node) -> bool:
        """And in the same way on every rank."""
        size = self._group.size
        if node.op is ops.linear.overload:
            by_row = constant_value(node.args[1][0]).data_ptr() in self._replicated
        else:
            by_row = node.op in _TOKENWISE_OPS or torch.Tag.pointwise in node.op.tags
        return (
            by_row
            and all(_is_whole(view, size) for view in node.creates)
            and all(_token_dim(v, size) is not None for v in node.reads if v.has_token_dim)
            and not any(isinstance(leaf, NumTokens) for leaf in leaves((node.args, node.kwargs)))
        )

    def _is_needed_whole(self, buffer: Buffer) -> bool:
        """Then computing on its shard would only add an all-gather."""
        return any(
            not self._is_tokenwise(reader)
            and any(v.buffer is buffer and not self._is_local_view(v) for v in reader.reads)
            for reader in self._graph.readers[buffer]
        )

    def _keep(self, node: Node) -> None:
        def located(view: View) -> View:
            shard = self._shards.get(view.buffer)
            if shard and self._is_local_view(view) and view not in node.mutates:
                return shard.view
            self._restore(view.buffer)
            return view

        self._nodes.append(self._with_views(node, located))
        for view in node.mutates:
            self._shards.pop(view.buffer, None)

    def _restore(self, buffer: Buffer) -> None:
        if not (shard := self._shards.get(buffer)) or shard.is_restored:
            return
        shard.is_restored = True
        (rank, size, name), own = astuple(self._group), shard.view
        width = resolve(own.shape[1], 0)
        if shard.zero_padded:
            sides = [rank * width, (size - 1 - rank) * width]
            whole = _dense(buffer, own.dtype, size * width)
            self._nodes.append(Node(aten.constant_pad_nd.default, (own, sides), whole))
        else:
            whole = _dense(buffer, own.dtype, size, width)
            self._nodes.append(Node(ops.all_gather.overload, (own, size, name), whole))

    def _new_shard(self, whole: View) -> _Shard:
        nbytes = NumTokens(resolve(whole.buffer.nbytes, 1) // self._group.size)
        shard = self._shards[whole.buffer] = _Shard(Buffer(nbytes), whole.dtype)
        return shard

    def _is_local_view(self, view: View) -> bool:
        """Whether it is what `Group.own_rows` makes of its buffer."""
        if view.buffer.storage is not None:
            return False
        width = resolve(view.buffer.nbytes, 1) // self._group.size // view.dtype.itemsize
        strides = width * self._group.size, int(width > 1)
        return view == View(
            view.buffer, view.dtype, self._group.rank * width, (NumTokens(), width), strides
        )

    def _local_view(self, view: View) -> View:
        if (along := _token_dim(view, self._group.size)) is None:
            return view
        shape = (*view.shape[:along], NumTokens(), *view.shape[along + 1 :])
        if shard := self._shards.get(view.buffer):
            return replace(view, buffer=shard.buffer, shape=shape)
        step = resolve(view.strides[along], 0)
        strides = (*view.strides[:along], step * self._group.size, *view.strides[along + 1 :])
        offset = resolve(view.offset, 0) + self._group.rank * step
        return View(view.buffer, view.dtype, offset, shape, strides)

    @staticmethod
    def _with_views(node: Node, change: Any) -> Node:
        parts = node.args, node.result, dict(node.kwargs)
        return Node(node.op, *map_leaves(lambda x: change(x) if isinstance(x, View) else x, parts))


def sequence_parallel(graph: Graph, group: Group, replicated: Container[int]) -> Graph:
    """`replicated` has the addresses of the packed matrices that every rank holds whole."""
    return _Pass(graph, group, replicated).run()
