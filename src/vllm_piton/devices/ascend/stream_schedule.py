"""Decides from a graph's structure what runs on the side streams, and when memory is free."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_piton import ops
from vllm_piton.devices.ascend.kernels import ATTENTION_OPS
from vllm_piton.graph.ir import Buffer, Graph, Node, View, constant_value
from vllm_piton.settings import PrefetchRatios

_LINEAR, _GATED_LINEAR = ops.linear.overload, ops.gated_linear.overload
_GATED = ops.gated_activation.overload
_EXPERTS = ops.moe_experts.overload, ops.moe_all_to_all.overload
# More would push out of the L2 cache what the running operator needs.
_MAX_PREFETCH_BYTES = 18 << 20


class Prefetch(NamedTuple):
    weight: View
    size: int


@dataclass(eq=False)
class ScheduledNode:
    """A node, with what its stream does around it."""

    node: Node
    # On the stream of the shared experts, which the first of them forks from the main one.
    on_side_stream: bool = False
    forks: bool = False
    # The main stream first waits for that one.
    joins: bool = False
    # Starts beside the node, for the one that follows.
    prefetch: Prefetch | None = None
    # A broadcast runs on a stream of its own. The main stream first waits for the earlier ones.
    awaits_broadcasts: bool = False
    frees: list[Buffer] = field(default_factory=list)


def _moe_input(graph: Graph, routed: Node) -> Buffer:
    """The experts' input as this rank has it, before the data-parallel ranks gather theirs."""
    x = routed.args[0].buffer
    maker = graph.creator.get(x)
    gathers = maker and maker.op is ops.all_gather.overload and graph.readers[x] == [routed]
    return maker.args[0].buffer if maker and gathers else x


def _shared_experts(graph: Graph, routed: Node, movable: Container[Node]) -> list[Node]:
    """The multiplies that read the routed experts' input, and all that follows from them alone."""
    x = _moe_input(graph, routed)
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
        # The router's branch has no activation of a gate.
        if any(node.op in (_GATED, _GATED_LINEAR) for node in branch):
            return branch
    return []


def with_shared_experts_first(graph: Graph, on_host: Container[Node]) -> tuple[Graph, set[Node]]:
    """Each layer's are moved up to where their input is first read. Also returns their nodes."""
    movable = {
        node
        for node in graph.nodes
        if node.is_pure and node not in on_host and graph.mutated.isdisjoint(_buffers(node))
    }
    before: dict[Node, list[Node]] = {}
    for routed in (node for node in graph.nodes if node.op in _EXPERTS):
        before[graph.readers[_moe_input(graph, routed)][0]] = _shared_experts(
            graph, routed, movable
        )
    aside = {node for branch in before.values() for node in branch}
    nodes = []
    for node in graph.nodes:
        nodes += [*before.get(node, ()), *(() if node in aside else (node,))]
    return Graph(nodes, graph.output), aside


def _ratios(nodes: Sequence[Node], ratios: PrefetchRatios) -> Iterator[tuple[Node, View, float]]:
    """Each multiply that a ratio is for, told by the nodes around it."""
    landmarks = (*ATTENTION_OPS, _GATED, _GATED_LINEAR, *_EXPERTS)
    last, waiting = None, list[Node]()
    for node in nodes:
        if node.op is _LINEAR and last is not None and last.op not in _EXPERTS:
            ratio = ratios.attn.o if last.op in ATTENTION_OPS else ratios.mlp.down
            yield node, node.args[1][0], ratio
            last = None
        elif node.op is _LINEAR:
            waiting.append(node)
        elif node.op in _EXPERTS:
            yield node, node.args[3][0], ratios.moe.gate_up
        elif node.op is _GATED_LINEAR:
            yield node, node.args[1][0], ratios.mlp.gate_up
        elif node.op in landmarks:
            ratio = ratios.attn.qkv if node.op in ATTENTION_OPS else ratios.mlp.gate_up
            yield from ((each, each.args[1][0], ratio) for each in waiting)
        if node.op in landmarks:
            last, waiting = node, []


def prefetches(nodes: Sequence[Node], ratios: PrefetchRatios) -> dict[Node, Prefetch]:
    """By the node before the one that needs the weight."""
    previous = dict(zip(nodes[1:], nodes, strict=False))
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
    aside: Container[Node],
    ahead: dict[Node, Prefetch],
    placed: Container[Buffer],
) -> list[ScheduledNode]:
    """For nodes that run without a break. Only the `placed` buffers outlive them."""
    items, last_use = list[ScheduledNode](), dict[Buffer, ScheduledNode]()
    # What the side stream has touched since its fork. None of it may be reused before the join.
    touched, made, arriving = set[Buffer](), set[Buffer](), set[Buffer]()
    for node in nodes:
        item = ScheduledNode(node, node in aside, prefetch=ahead.get(node))
        used, is_broadcast = _buffers(node), node.op is ops.broadcast.overload
        if arriving and (is_broadcast or arriving & used):
            item.awaits_broadcasts, arriving = True, set()
        if is_broadcast:
            arriving |= used
        if item.on_side_stream:
            item.forks = not items or not items[-1].on_side_stream
            touched |= used
            made.update(view.buffer for view in node.creates)
        elif touched and (
            made & used or node.mutates or any(v.buffer in placed for v in node.creates)
        ):
            item.joins, used, touched, made = True, used | touched, set(), set()
        last_use |= dict.fromkeys(used, item)
        items.append(item)
    for buffer, item in last_use.items():
        if buffer not in touched:
            item.frees.append(buffer)
    return items
