"""Sequence parallelism (SP, FlashComm1), as a graph pass.

An all-reduce equals a reduce-scatter followed by an all-gather. The pass delays the all-gather for
as long as the following nodes treat each token independently, so each rank computes those nodes
only for its own tokens. The graph's symbolic token count is per rank.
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
# Anything added to a value that is replicated on all ranks is replicated too.
_SUMS = (aten.add.Tensor, ops.add_rms_norm.overload)
_SCALINGS = (aten.mul.Tensor, aten.mul_.Tensor)


@dataclass
class _Shard:
    """This rank's tokens of a buffer."""

    buffer: Buffer
    dtype: torch.dtype
    # Whether the full buffer is zero for other ranks' tokens, instead of holding their shards.
    zero_padded: bool = False
    # Whether the full buffer has been materialized too.
    is_restored: bool = False

    @property
    def view(self) -> View:
        hidden_size = resolve(self.buffer.nbytes, 1) // self.dtype.itemsize
        return _dense(self.buffer, self.dtype, hidden_size)


def _dense(buffer: Buffer, dtype: torch.dtype, *sizes: int) -> View:
    strides = (prod(sizes[i + 1 :]) * (size > 1) for i, size in enumerate(sizes))
    return View(buffer, dtype, 0, (NumTokens(), *sizes), (prod(sizes), *strides))


def _token_dim(view: View, multiple: int) -> int | None:
    """Return the view's only token dimension, if that has `multiple` times the symbolic count."""
    dims = [i for i, size in enumerate(view.shape) if isinstance(size, NumTokens)]
    fits = view.has_static_layout and len(dims) == 1 and view.shape[dims[0]] == NumTokens(multiple)
    return dims[0] if fits else None


def _is_whole(view: View, multiple: int) -> bool:
    """Whether the view covers a whole temporary buffer, contiguous by token."""
    if (dim := _token_dim(view, multiple)) is None:
        return False
    token_numel = prod(size for size in view.shape if isinstance(size, int))
    nbytes = NumTokens(multiple * token_numel * view.dtype.itemsize)
    return (view.offset, view.strides[dim], view.buffer.nbytes) == (0, token_numel, nbytes)


class _Pass:
    """Rewrites a graph node by node, tracking which buffers exist only as per-rank shards."""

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
        """Rewrite a node whose result can stay sharded by token. Return whether it was one."""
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
        """Replace an all-reduce with a reduce-scatter, or drop it if its input is zero-padded."""
        size, shard = self._group.size, self._shards.get(x.buffer)
        if not _is_whole(x, size):
            return False
        if shard and shard.zero_padded and self._graph.readers[x.buffer][-1].result == total:
            self._shards[total.buffer] = _Shard(shard.buffer, x.dtype)
            return True
        self._restore(x.buffer)
        local = self._new_shard(total).view
        by_rank = _dense(x.buffer, x.dtype, size, resolve(local.shape[1], 0))
        self._nodes.append(Node(ops.reduce_scatter.overload, (by_rank, self._group.name), local))
        return True

    def _runs_on_shards(self, node: Node) -> bool:
        """Emit the node on this rank's tokens alone, if valid and useful. Return whether it was."""
        varying = [view for view in node.reads if view.has_token_dim]
        shards = [self._shards.get(view.buffer) for view in varying]
        sharded = [(view, shard) for view, shard in zip(varying, shards, strict=True) if shard]
        if not self._is_tokenwise(node) or not sharded:
            return False
        if not all(_is_whole(view, self._group.size) for view, _ in sharded):
            return False
        if zero_padded := any(shard.zero_padded for _, shard in sharded):
            keeps_zeros = (node.op, len(node.reads)) in (
                (aten.add.Tensor, 2),
                *((op, 1) for op in _SCALINGS),
            )
            if not keeps_zeros or not all(shard and shard.zero_padded for shard in shards):
                return False
        elif (None in shards and node.op not in _SUMS) or all(
            self._is_needed_whole(view.buffer) for view, _ in sharded
        ):
            return False
        changed = [self._shards.get(view.buffer) for view in node.mutates]
        if not all(shard and not shard.is_restored for shard in changed):
            return False
        for view in node.creates:
            self._new_shard(view).zero_padded = zero_padded
        self._nodes.append(self._with_views(node, self._local_view))
        return True

    def _is_tokenwise(self, node: Node) -> bool:
        """Whether the node treats each token independently, and identically on every rank."""
        size = self._group.size
        if node.op is ops.linear.overload:
            tokenwise = constant_value(node.args[1].data).data_ptr() in self._replicated
        elif node.op is aten.cat.default:
            # The routed experts of all layers, which then need only one all-gather.
            sources = (self._graph.creator.get(view.buffer) for view in node.reads)
            tokenwise = all(x and x.op is ops.moe_route.overload for x in sources)
        else:
            tokenwise = node.op in _TOKENWISE_OPS or torch.Tag.pointwise in node.op.tags
        return (
            tokenwise
            and all(_is_whole(view, size) for view in node.creates)
            and all(_token_dim(v, size) is not None for v in node.reads if v.has_token_dim)
            and not any(isinstance(leaf, NumTokens) for leaf in leaves((node.args, node.kwargs)))
        )

    def _is_needed_whole(self, buffer: Buffer) -> bool:
        """Whether a reader needs all tokens, so that sharding would only add an all-gather."""
        return any(
            not self._is_tokenwise(reader)
            and any(v.buffer is buffer and not self._is_local_view(v) for v in reader.reads)
            for reader in self._graph.readers[buffer]
        )

    def _keep(self, node: Node) -> None:
        """Emit the node unchanged, after restoring the full buffers that it reads."""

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
        """Emit the delayed all-gather or zero padding that materializes a sharded buffer."""
        if not (shard := self._shards.get(buffer)) or shard.is_restored:
            return
        shard.is_restored = True
        (rank, size, name), local = astuple(self._group), shard.view
        hidden_size = resolve(local.shape[1], 0)
        if shard.zero_padded:
            padding = [rank * hidden_size, (size - 1 - rank) * hidden_size]
            whole = _dense(buffer, local.dtype, size * hidden_size)
            self._nodes.append(Node(aten.constant_pad_nd.default, (local, padding), whole))
        else:
            whole = _dense(buffer, local.dtype, size, hidden_size)
            self._nodes.append(Node(ops.all_gather.overload, (local, size, name), whole))

    def _new_shard(self, whole: View) -> _Shard:
        nbytes = NumTokens(resolve(whole.buffer.nbytes, 1) // self._group.size)
        shard = self._shards[whole.buffer] = _Shard(Buffer(nbytes), whole.dtype)
        return shard

    def _is_local_view(self, view: View) -> bool:
        """Whether the view equals `Group.local_tokens` of its buffer."""
        if view.buffer.storage is not None:
            return False
        hidden_size = resolve(view.buffer.nbytes, 1) // self._group.size // view.dtype.itemsize
        strides = hidden_size * self._group.size, int(hidden_size > 1)
        return view == View(
            view.buffer,
            view.dtype,
            self._group.rank * hidden_size,
            (NumTokens(), hidden_size),
            strides,
        )

    def _local_view(self, view: View) -> View:
        """Return the part of a view that has this rank's tokens."""
        if (dim := _token_dim(view, self._group.size)) is None:
            return view
        shape = (*view.shape[:dim], NumTokens(), *view.shape[dim + 1 :])
        if shard := self._shards.get(view.buffer):
            return replace(view, buffer=shard.buffer, shape=shape)
        stride = resolve(view.strides[dim], 0)
        strides = (*view.strides[:dim], stride * self._group.size, *view.strides[dim + 1 :])
        offset = resolve(view.offset, 0) + self._group.rank * stride
        return View(view.buffer, view.dtype, offset, shape, strides)

    @staticmethod
    def _with_views(node: Node, change: Any) -> Node:
        parts = node.args, node.result, dict(node.kwargs)
        return Node(node.op, *map_leaves(lambda x: change(x) if isinstance(x, View) else x, parts))


def sequence_parallel(graph: Graph, group: Group, replicated: Container[int]) -> Graph:
    """Return `graph` rewritten for SP over the TP `group`.

    `replicated` holds the data pointers of the packed weights that are unsharded on every rank.
    """
    return _Pass(graph, group, replicated).run()
