"""Passes that do work once, or never, in place of at every step."""

from collections.abc import Iterable, Sequence

import torch

from vllm_piton.graph.ir import Buffer, Graph, Node, NumTokens, View, device_of, leaves, resolve

aten = torch.ops.aten
_ALLOCATIONS = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
)
_ROW_WISE = (aten._to_copy, aten.cat, aten.clone)
_TABLE_CHUNK = 4096


def _evaluate(
    nodes: Iterable[Node], rows: int, storages: dict[Buffer, torch.UntypedStorage]
) -> dict[Buffer, torch.UntypedStorage]:
    """Runs the nodes, and adds the buffers that they make to `storages`."""

    def tensor_of(view: View) -> torch.Tensor:
        storage = storages.get(view.buffer, view.buffer.storage)
        assert storage is not None
        return view.tensor(rows, storage)

    for node in nodes:
        device = node.kwargs.get("device") or device_of(map(tensor_of, node.reads))
        for view in node.creates:
            storages[view.buffer] = view.buffer.new_storage(rows, device)
        node.run(rows, tensor_of)
    return storages


def fold_constants(graph: Graph) -> Graph:
    """Also drops allocations. A folded buffer gets its storage in place."""
    dropped: dict[Node, None] = {}
    for node in graph.nodes:
        if node.op.overloadpacket in _ALLOCATIONS:
            dropped[node] = None
        elif (
            node.is_pure
            and all(map(graph.is_constant, node.reads))
            and not any(isinstance(leaf, NumTokens) for leaf in leaves((node.args, node.kwargs)))
            and not any(view.buffer in graph.mutated or view.has_token_dim for view in node.creates)
            and graph.output.buffer not in (view.buffer for view in node.creates)
        ):
            for buffer, storage in _evaluate([node], 0, {}).items():
                buffer.storage = storage
            dropped[node] = None
    return graph.replaced(dropped)


def drop_unused(graph: Graph) -> Graph:
    needed, kept = {graph.output.buffer}, []
    for node in reversed(graph.nodes):
        if not node.is_pure or any(view.buffer in needed for view in node.creates):
            needed.update(view.buffer for view in node.reads)
            kept.append(node)
    return Graph(kept[::-1], graph.output)


def _steps_by_row(view: View, positions: View) -> bool:
    """Whether index i of its one row dimension stays within row i of its buffer."""
    unit = resolve(positions.shape[0], 1)
    nbytes = (
        NumTokens(unit * positions.dtype.itemsize)
        if view.buffer is positions.buffer
        else view.buffer.nbytes
    )
    dimensions = list(zip(view.shape, view.strides, strict=True))
    along_rows = [(size, stride) for size, stride in dimensions if isinstance(size, NumTokens)]
    return (
        isinstance(nbytes, NumTokens)
        and view.has_static_layout
        and along_rows == [(NumTokens(unit), nbytes.multiple // unit // view.dtype.itemsize)]
    )


def _of_position_alone(graph: Graph, positions: View) -> list[Node]:
    derived, nodes = {positions.buffer}, []
    for node in graph.nodes:
        row_wise = torch.Tag.pointwise in node.op.tags or node.op.overloadpacket in _ROW_WISE
        varying = [view for view in node.reads if not graph.is_constant(view)]
        if (
            row_wise
            and node.is_pure
            and varying
            and all(view.buffer in derived for view in varying)
            and all(_steps_by_row(view, positions) for view in (*varying, *node.creates))
            and not any(view.buffer in graph.mutated for view in (*varying, *node.creates))
            and not any(isinstance(leaf, NumTokens) for leaf in leaves((node.args, node.kwargs)))
        ):
            derived.update(view.buffer for view in node.creates)
            nodes.append(node)
    return nodes


def _tables(
    nodes: Sequence[Node], wanted: Sequence[View], positions: View, count: int
) -> list[torch.Tensor]:
    assert positions.buffer.storage is not None
    unit, device = resolve(positions.shape[0], 1), positions.buffer.storage.device
    every = torch.arange(count + -count % unit, dtype=positions.dtype, device=device)
    parts: list[list[torch.Tensor]] = [[] for _ in wanted]
    for chunk in every.view(-1, unit).split(_TABLE_CHUNK):
        storages = _evaluate(nodes, len(chunk), {positions.buffer: chunk.clone().untyped_storage()})
        for view, own in zip(wanted, parts, strict=True):
            own.append(view.tensor(len(chunk), storages[view.buffer]))
    return [torch.cat(own) for own in parts]


def tabulate_positions(graph: Graph, positions: View, count: int) -> Graph:
    """What each row computes from its position alone becomes a look-up in a table of `count` rows.

    That is how transformers' models get their cosines and sines.
    """
    nodes = _of_position_alone(graph, positions)
    looked_up: dict[Node, View] = {}
    for node in nodes:
        (view, *others), nbytes = node.creates, node.creates[0].buffer.nbytes
        leaves_them = any(reader not in nodes for reader in graph.readers[view.buffer])
        if leaves_them and view.dtype.is_floating_point and not others:
            width = resolve(nbytes, 1) // resolve(positions.shape[0], 1) // view.dtype.itemsize
            looked_up[node] = View(
                view.buffer, view.dtype, 0, (positions.shape[0], width), (width, int(width > 1))
            )
    if not looked_up:
        return graph
    tables = _tables(nodes, list(looked_up.values()), positions, count)
    return drop_unused(
        graph.replaced(
            {
                node: Node(aten.embedding.default, (View.of_constant(table), positions), whole)
                for (node, whole), table in zip(looked_up.items(), tables, strict=True)
            }
        )
    )
