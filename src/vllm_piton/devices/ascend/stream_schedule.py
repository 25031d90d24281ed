"""Multi-stream scheduling on Ascend: shared expert overlap, weight prefetch and buffer frees.

Everything is derived from the graph's structure, so no model code is involved.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from vllm_piton import ops
from vllm_piton.devices.ascend.kernels import ATTENTION_OPS
from vllm_piton.graph.ir import Buffer, Graph, Node, View, constant_value
from vllm_piton.settings import PrefetchRatios

_LINEAR, _GATED_LINEAR = ops.linear.overload, ops.gated_linear.overload
_GATED = ops.gated_activation.overload
_EXPERTS = ops.moe_experts.overload, ops.moe_all_gather.overload, ops.moe_all_to_all.overload
# A larger prefetch would evict the running operator's data from the L2 cache.
_MAX_PREFETCH_BYTES = 18 << 20


class Prefetch(NamedTuple):
    """A request to load the first `size` bytes of `weight` into the L2 cache."""

    weight: View
    size: int


@dataclass(eq=False)
class ScheduledNode:
    """A graph node with its stream, the waits before it, and the buffers to free after it."""

    node: Node
    # Whether the node runs on the shared experts' stream. The first such node forks that stream
    # from the main one.
    on_side_stream: bool = False
    forks: bool = False
    # Whether the main stream first waits for the shared experts' stream.
    joins: bool = False
    # Runs concurrently with this node, for the next one.
    prefetch: Prefetch | None = None
    # Whether the main stream first waits for earlier broadcasts, which run on a side stream.
    awaits_broadcasts: bool = False
    frees: list[Buffer] = field(default_factory=list)


def _shared_experts(graph: Graph, routed: Node, movable: Container[Node]) -> list[Node]:
    """Return the GEMMs that read the routed experts' input, and what depends on them alone."""
    x = routed.args[0].buffer
    for first in graph.readers[x]:
        if first.op not in (_LINEAR, _GATED_LINEAR) or x in graph.mutated:
            continue
        known, branch = {x}, []
        for node in graph.nodes[graph.order[first] :]:
            varying = {view.buffer for view in node.reads if not graph.is_constant(view)}
            follows = node is first or (varying <= known and bool(varying - {x}))
            if follows and node in movable and node.op not in _EXPERTS:
                known.update(view.buffer for view in node.creates)
                branch.append(node)
        # A gated activation tells the shared experts' branch from the router's.
        if any(node.op in (_GATED, _GATED_LINEAR) for node in branch):
            return branch
    return []


def with_shared_experts_first(graph: Graph, on_host: Container[Node]) -> tuple[Graph, set[Node]]:
    """Move each MoE layer's shared experts up to the first read of their input.

    Returns the reordered graph, and the moved nodes, which run on a side stream.
    """
    movable = {
        node
        for node in graph.nodes
        if node.is_pure and node not in on_host and graph.mutated.isdisjoint(_buffers(node))
    }
    before: dict[Node, list[Node]] = {}
    for routed in (node for node in graph.nodes if node.op in _EXPERTS):
        before[graph.readers[routed.args[0].buffer][0]] = _shared_experts(graph, routed, movable)
    side_nodes = {node for branch in before.values() for node in branch}
    nodes = []
    for node in graph.nodes:
        nodes += [*before.get(node, ()), *(() if node in side_nodes else (node,))]
    return Graph(nodes, graph.output), side_nodes


def _ratios(nodes: Sequence[Node], ratios: PrefetchRatios) -> Iterator[tuple[Node, View, float]]:
    """Yield each GEMM with its weight and prefetch ratio, identified by the nodes around it."""
    landmarks = (*ATTENTION_OPS, _GATED, _GATED_LINEAR, *_EXPERTS)
    last, waiting = None, list[Node]()
    for node in nodes:
        if node.op is _LINEAR and last is not None and last.op not in _EXPERTS:
            ratio = ratios.attn.o if last.op in ATTENTION_OPS else ratios.mlp.down
            yield node, node.args[1].data, ratio
            last = None
        elif node.op is _LINEAR:
            waiting.append(node)
        elif node.op in _EXPERTS:
            yield node, node.args[3].data, ratios.moe.gate_up
        elif node.op is _GATED_LINEAR:
            yield node, node.args[1].data, ratios.mlp.gate_up
        elif node.op in landmarks:
            ratio = ratios.attn.qkv if node.op in ATTENTION_OPS else ratios.mlp.gate_up
            yield from ((linear, linear.args[1].data, ratio) for linear in waiting)
        if node.op in landmarks:
            last, waiting = node, []


def prefetches(
    nodes: Sequence[Node], fused: Mapping[Node, Node], ratios: PrefetchRatios
) -> dict[Node, Prefetch]:
    """Return the weight prefetches, keyed by the node before the one that needs the weight.

    `nodes` are the main stream's before fusion. `fused` has those after it, in order, each with the
    node whose place it has.
    """
    previous = {fused[node]: before for before, node in reversed(list(pairwise(fused)))}
    return {
        previous[node]: Prefetch(weight, size)
        for node, weight, ratio in _ratios(nodes, ratios)
        if node in previous
        and (size := min(int(ratio * constant_value(weight).nbytes), _MAX_PREFETCH_BYTES))
    }


def _buffers(node: Node) -> set[Buffer]:
    return {view.buffer for view in (*node.reads, *node.creates)}


def schedule_nodes(
    nodes: Sequence[Node],
    side_nodes: Container[Node],
    prefetch_at: dict[Node, Prefetch],
    placed: Container[Buffer],
) -> list[ScheduledNode]:
    """Assign streams, waits and frees to consecutive `nodes`.

    Only `placed` buffers outlive them.
    """
    items, last_use = list[ScheduledNode](), dict[Buffer, ScheduledNode]()
    # Buffers that the side stream has used since its fork must not be reused before the join.
    touched, created, in_flight = set[Buffer](), set[Buffer](), set[Buffer]()
    for node in nodes:
        item = ScheduledNode(node, node in side_nodes, prefetch=prefetch_at.get(node))
        used, is_broadcast = _buffers(node), node.op is ops.broadcast.overload
        if in_flight and (is_broadcast or in_flight & used):
            item.awaits_broadcasts, in_flight = True, set()
        if is_broadcast:
            in_flight |= used
        if item.on_side_stream:
            item.forks = not items or not items[-1].on_side_stream
            touched |= used
            created.update(view.buffer for view in node.creates)
        elif touched and (
            created & used or node.mutates or any(v.buffer in placed for v in node.creates)
        ):
            item.joins, used, touched, created = True, used | touched, set(), set()
        last_use |= dict.fromkeys(used, item)
        items.append(item)
    for buffer, item in last_use.items():
        if buffer not in touched:
            item.frees.append(buffer)
    return items
