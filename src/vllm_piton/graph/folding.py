"""Graph passes: constant folding, dead-code elimination, and lookup tables by position."""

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
_PER_TOKEN_OPS = (aten._to_copy, aten.cat, aten.clone)
_TABLE_CHUNK = 4096


def _evaluate(
    nodes: Iterable[Node], num_tokens: int, storages: dict[Buffer, torch.UntypedStorage]
) -> dict[Buffer, torch.UntypedStorage]:
    """Run `nodes`, and add the buffers that they create to `storages`."""

    def tensor_of(view: View) -> torch.Tensor:
        storage = storages.get(view.buffer, view.buffer.storage)
        assert storage is not None
        return view.tensor(num_tokens, storage)

    for node in nodes:
        device = node.kwargs.get("device") or device_of(map(tensor_of, node.reads))
        for view in node.creates:
            storages[view.buffer] = view.buffer.new_storage(num_tokens, device)
        node.run(num_tokens, tensor_of)
    return storages


def fold_constants(graph: Graph) -> Graph:
    """Evaluate the nodes with constant inputs now, and return the graph without them.

    Nodes that only allocate, such as `torch.empty`, are dropped too. The results are stored in the
    nodes' `Buffer`s, which the new graph shares with `graph`.
    """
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
    """Return the graph without the pure nodes whose results nothing reads."""
    needed, kept = {graph.output.buffer}, []
    for node in reversed(graph.nodes):
        if not node.is_pure or any(view.buffer in needed for view in node.creates):
            needed.update(view.buffer for view in node.reads)
            kept.append(node)
    return Graph(kept[::-1], graph.output)


def _is_token_major(view: View, positions: View) -> bool:
    """Return whether index i of the view's one token dimension stays within token i's bytes."""
    token_multiple = resolve(positions.shape[0], 1)
    nbytes = (
        NumTokens(token_multiple * positions.dtype.itemsize)
        if view.buffer is positions.buffer
        else view.buffer.nbytes
    )
    dimensions = list(zip(view.shape, view.strides, strict=True))
    token_dims = [(size, stride) for size, stride in dimensions if isinstance(size, NumTokens)]
    return (
        isinstance(nbytes, NumTokens)
        and view.has_static_layout
        and token_dims
        == [(NumTokens(token_multiple), nbytes.multiple // token_multiple // view.dtype.itemsize)]
    )


def _position_only_nodes(graph: Graph, positions: View) -> list[Node]:
    """Return the nodes whose result for a token depends only on that token's position."""
    derived, nodes = {positions.buffer}, []
    for node in graph.nodes:
        per_token = torch.Tag.pointwise in node.op.tags or node.op.overloadpacket in _PER_TOKEN_OPS
        varying = [view for view in node.reads if not graph.is_constant(view)]
        if (
            per_token
            and node.is_pure
            and varying
            and all(view.buffer in derived for view in varying)
            and all(_is_token_major(view, positions) for view in (*varying, *node.creates))
            and not any(view.buffer in graph.mutated for view in (*varying, *node.creates))
            and not any(isinstance(leaf, NumTokens) for leaf in leaves((node.args, node.kwargs)))
        ):
            derived.update(view.buffer for view in node.creates)
            nodes.append(node)
    return nodes


def _tables(
    nodes: Sequence[Node], outputs: Sequence[View], positions: View, num_positions: int
) -> list[torch.Tensor]:
    """Evaluate `nodes` for every position, and return a table for each view in `outputs`."""
    assert positions.buffer.storage is not None
    token_multiple, device = resolve(positions.shape[0], 1), positions.buffer.storage.device
    all_positions = torch.arange(
        num_positions + -num_positions % token_multiple, dtype=positions.dtype, device=device
    )
    parts: list[list[torch.Tensor]] = [[] for _ in outputs]
    for chunk in all_positions.view(-1, token_multiple).split(_TABLE_CHUNK):
        storages = _evaluate(nodes, len(chunk), {positions.buffer: chunk.clone().untyped_storage()})
        for view, chunks in zip(outputs, parts, strict=True):
            chunks.append(view.tensor(len(chunk), storages[view.buffer]))
    return [torch.cat(chunks) for chunks in parts]


def tabulate_positions(graph: Graph, positions: View, num_positions: int) -> Graph:
    """Replace what a token computes from its position alone with a lookup in a table.

    Positions are below `num_positions`. This covers the RoPE cosines and sines of transformers'
    models.
    """
    nodes = _position_only_nodes(graph, positions)
    looked_up: dict[Node, View] = {}
    for node in nodes:
        (view, *others), nbytes = node.creates, node.creates[0].buffer.nbytes
        has_outside_reader = any(reader not in nodes for reader in graph.readers[view.buffer])
        if has_outside_reader and view.dtype.is_floating_point and not others:
            width = resolve(nbytes, 1) // resolve(positions.shape[0], 1) // view.dtype.itemsize
            looked_up[node] = View(
                view.buffer, view.dtype, 0, (positions.shape[0], width), (width, int(width > 1))
            )
    if not looked_up:
        return graph
    tables = _tables(nodes, list(looked_up.values()), positions, num_positions)
    return drop_unused(
        graph.replaced(
            {
                node: Node(aten.embedding.default, (View.of_constant(table), positions), view)
                for (node, view), table in zip(looked_up.items(), tables, strict=True)
            }
        )
    )
