"""Graph mode on Ascend: captures and replays ACL graphs (`torch_npu.npu.NPUGraph`).

Each capture size has one ACL graph for each run of nodes between host nodes. A step that no
captured graph is valid for runs the same nodes one by one.

FIA is fused infer attention, the vendor's attention operator.
"""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch_npu

from vllm_piton import ops
from vllm_piton.devices.ascend import fusion, stream_schedule
from vllm_piton.devices.ascend.attention import ANY_QUERY_LEN
from vllm_piton.devices.ascend.attention_tasks import AttentionLauncher, GraphTasks, Workspace
from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.copies import AscendCopies
from vllm_piton.devices.ascend.interpreter import Interpreter
from vllm_piton.devices.ascend.kernels import (
    ATTENTION_OPS,
    PER_REQUEST_OPS,
    CaptureLimits,
    capture_limits,
)
from vllm_piton.devices.ascend.stream_schedule import ScheduledNode
from vllm_piton.graph.ir import Buffer, Graph, Node, View, constant_value, map_leaves, resolve
from vllm_piton.graph.plan import Plan, buffer_lifetimes
from vllm_piton.graph.replay import ReplayNode
from vllm_piton.settings import Settings

_logger = logging.getLogger("vllm.piton")


class _Piece(NamedTuple):
    """Consecutive nodes that either form one ACL graph or all run outside any graph."""

    items: list[ScheduledNode]
    on_host: bool


@dataclass
class _Bucket:
    """The ACL graphs of one capture size."""

    # For each piece its graph and the launcher with its FIA tasks, or None if it runs on the host.
    graphs: list[tuple[Any, GraphTasks] | None]
    # How many fences the timeline had when the last replay was launched. None before the first.
    last_replay: int | None = None


class _GraphMemory:
    """The memory pool and the FIA workspace of all ACL graphs, which run one at a time."""

    def __init__(self) -> None:
        self.pool, self.workspace = torch_npu.npu.graph_pool_handle(), Workspace()


@dataclass(frozen=True)
class ReplayContext:
    """What the replays of one NPU share."""

    chip: Chip
    settings: Settings
    device: torch.device
    copies: AscendCopies
    # Builds the kernel table for a launcher, so that capture can record FIA as updatable tasks.
    kernels_for: Callable[[AttentionLauncher], ops.Kernels]
    _memory: WeakValueDictionary[None, _GraphMemory] = field(default_factory=WeakValueDictionary)

    def graph_memory(self) -> _GraphMemory:
        """Return the memory of the graphs that are alive. A pool ends with its last graph."""
        return self._memory.setdefault(None, _GraphMemory())


def _limits_of(chip: Chip, node: Node) -> CaptureLimits:
    def shaped(leaf: Any) -> Any:
        if not isinstance(leaf, View):
            return leaf
        if leaf.buffer.storage is not None and not leaf.has_token_dim:
            return constant_value(leaf)
        return torch.empty([resolve(n, 1) for n in leaf.shape], dtype=leaf.dtype, device="meta")

    return capture_limits(chip, node.op, map_leaves(shaped, node.args))


def _tokens_per_unit(node: Node) -> int:
    return resolve(node.args[0].shape[0], 1)


def _why_on_host(node: Node) -> str | None:
    if node.op.namespace not in ("aten", "piton"):
        return "it is not a torch or Piton operator"
    if node.op in (
        ops.apply_lora.overload,
        ops.moe_all_gather.overload,
        ops.moe_all_to_all.overload,
    ):
        # Their host tensors are the same in all steps that replay a graph.
        return None
    if node.op is ops.block_sparse_attention.overload:
        # Its FIA tasks are given the host's lengths anew for each replay.
        return None
    storages = (view.buffer.storage for view in node.reads if view.shape)
    devices = (
        *(storage.device for storage in storages if storage is not None),
        node.kwargs.get("device"),
    )
    return "it uses the host's memory" if torch.device("cpu") in devices else None


def _outliving(graph: Graph, pieces: Sequence[Sequence[Node]]) -> set[Buffer]:
    """Return the temporaries that need a fixed address because several pieces use them."""
    piece_of = [*(index for index, nodes in enumerate(pieces) for _ in nodes), len(pieces)]
    lifetimes = buffer_lifetimes(graph).items()
    return {buffer for buffer, (first, last) in lifetimes if piece_of[first] != piece_of[last]}


def _distinct_limits(node_limits: Mapping[Node, CaptureLimits]) -> list[tuple[CaptureLimits, int]]:
    """Return the limits that a replayed step must meet, each with its tokens for each unit."""
    distinct = {}
    for node, limits in node_limits.items():
        if not limits.why_not_capturable:
            lengths = (tensor.data_ptr() for tensor in limits.requests[:2])
            distinct[*lengths, *limits[1:]] = limits, _tokens_per_unit(node)
    return list(distinct.values())


class AscendReplay:
    """Runs a captured graph on the NPU, from ACL graphs where they are valid for the step.

    `capacity` is the largest token count.
    """

    def __init__(self, graph: Graph, capacity: int, context: ReplayContext) -> None:
        self._context, chip, settings = context, context.chip, context.settings
        node_limits = {
            node: _limits_of(chip, node) for node in graph.nodes if node.op in PER_REQUEST_OPS
        }
        reasons = {
            n: node_limits[n].why_not_capturable if n in node_limits else _why_on_host(n)
            for n in graph.nodes
        }
        on_host = {node for node, reason in reasons.items() if reason}
        self._limits = _distinct_limits(node_limits)
        self.max_query_len = min((x.max_query_len for x, _ in self._limits), default=ANY_QUERY_LEN)
        self._unit = next(
            (_tokens_per_unit(node) for node in node_limits if node.op in ATTENTION_OPS), 1
        )
        # A replay cannot notify the KV connector after each layer, so only decodes use graphs.
        if self._limits and any(node.op is ops.layer_written.overload for node in graph.nodes):
            self.max_query_len = 1

        side_nodes: set[Node] = set()
        if settings.multistream_overlap_shared_expert:
            graph, side_nodes = stream_schedule.with_shared_experts_first(graph, on_host)
        main_nodes = [node for node in graph.nodes if node not in side_nodes]
        graph, origins = fusion.fuse(graph, chip, on_host)
        side_nodes = {node for node in graph.nodes if origins[node] in side_nodes}
        prefetching, prefetches = settings.weight_prefetch_config, {}
        if prefetching.enabled and chip.has("npu_prefetch"):
            fused = {node: origins[node] for node in graph.nodes if node not in side_nodes}
            prefetches = stream_schedule.prefetches(main_nodes, fused, prefetching.prefetch_ratio)

        runs = [list(nodes) for _, nodes in groupby(graph.nodes, lambda x: origins[x] in on_host)]
        placed = _outliving(graph, runs)
        allocate = partial(torch.zeros, dtype=torch.uint8, device=context.device)
        self.plan = Plan(graph, capacity, allocate, only=placed)
        self._pieces = [
            _Piece(
                stream_schedule.schedule_nodes(nodes, side_nodes, prefetches, placed),
                origins[nodes[0]] in on_host,
            )
            for nodes in runs
        ]
        self._interpreter = Interpreter(self.plan)
        self._buckets: dict[int, _Bucket] = {}
        self._memory: _GraphMemory | None = None
        self._update_stream = torch_npu.npu.Stream()
        self.replay_nodes = [
            ReplayNode(item.node.name, partial(self._run_alone, item), reasons[origins[item.node]])
            for piece in self._pieces
            for item in piece.items
        ]

    def run(self, num_tokens: int, wanted: Sequence[int] | None = None) -> None:
        """Run one step: replay the ACL graphs of this size if valid, or else launch each node.

        A graph is launched first, and its FIA tasks are updated while it runs. It waits at each
        task for the update, so the NPU starts before the host has gone through all layers.
        """
        if not ((bucket := self._buckets.get(num_tokens)) and self._is_replayable(num_tokens)):
            return self.run_unspecialized(num_tokens)
        timeline, earlier = self._context.copies.timeline, None
        if bucket.last_replay is not None and any(x and x[1].tasks for x in bucket.graphs):
            earlier = timeline.fence_after(bucket.last_replay)
        for piece, captured in zip(self._pieces, bucket.graphs, strict=True):
            if captured is None:
                self._interpreter.run(piece.items, num_tokens)
                continue
            graph, launcher = captured
            launcher.upload_lengths()
            graph.replay()
            if launcher.tasks:
                launcher.update_tasks(self._update_stream, earlier)
        bucket.last_replay = timeline.num_fences
        return None

    def run_unspecialized(self, num_tokens: int) -> None:
        """Launch each node."""
        for piece in self._pieces:
            self._interpreter.run(piece.items, num_tokens)

    def specialize(self, sizes: Sequence[int], pad: Callable[[int], object]) -> list[int]:
        """Capture ACL graphs for as many of `sizes` as the NPU can hold, and return those sizes.

        `pad(n)` fills the input buffers with a dummy step of n tokens.
        """
        # Warm up first: an operator's first run at a size may allocate and synchronize, which
        # capture forbids. Warm-up runs collectives, so it precedes anything that can fail on one
        # rank only.
        for num_tokens in (sizes := sorted(sizes, reverse=True)):
            pad(num_tokens)
            for piece in self._pieces:
                if not piece.on_host:
                    self._interpreter.run(piece.items, num_tokens)
        while sizes:
            try:
                self._capture_all(sizes, pad)
                break
            except RuntimeError as error:
                sizes = sizes[::2] if len(sizes) > 1 else []
                _logger.warning(
                    "Piton falls back to %d ACL graph capture sizes: %s", len(sizes), str(error)
                )
            finally:
                self._context.copies.per_step.clear()
            # An ACL graph releases its streams only when it is garbage collected.
            self._buckets, self._memory = {}, None
            gc.collect()
        return sorted(self._buckets)

    def _capture_all(self, sizes: Sequence[int], pad: Callable[[int], object]) -> None:
        """Capture `sizes`, largest first, so that smaller ones reuse its memory in the pool."""
        for num_tokens in sizes:
            pad(num_tokens)
            # A graph has one FIA call per layer, and this size would need several.
            if self._is_replayable(num_tokens):
                graphs = [self._capture(piece, num_tokens) for piece in self._pieces]
                self._buckets[num_tokens] = _Bucket(graphs)

    def _capture(self, piece: _Piece, num_tokens: int) -> tuple[Any, GraphTasks] | None:
        if piece.on_host:
            return None
        context, graph = self._context, torch_npu.npu.NPUGraph()
        memory = self._memory = context.graph_memory()
        shape = len(self._limits), num_tokens * self._unit
        lengths = torch.ones(shape, dtype=torch.int32, device=context.device)
        launcher = GraphTasks(context.copies, memory.workspace, lengths)
        # A capture that fails to begin or to end leaves its own stream current.
        restoring = torch_npu.npu.stream(torch_npu.npu.current_stream())
        kernels = ops.use_kernels(context.kernels_for(launcher))
        with kernels, restoring, torch_npu.npu.graph(graph, pool=memory.pool):
            self._interpreter.run(piece.items, num_tokens)
        return graph, launcher

    def _is_replayable(self, num_tokens: int) -> bool:
        return all(
            limits.requests.is_one_call(num_tokens * unit, self.max_query_len, limits.block_limit)
            for limits, unit in self._limits
        )

    def _run_alone(self, item: ScheduledNode, num_tokens: int) -> None:
        self._interpreter.issue(item, num_tokens)
        torch_npu.npu.synchronize()
