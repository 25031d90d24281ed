"""Graph mode on Ascend: captures and replays ACL graphs (`torch_npu.npu.NPUGraph`).

Each capture size has one ACL graph for each run of nodes between host nodes. A step that no
captured graph is valid for runs the same nodes one by one.

FIA is fused infer attention, the vendor's attention operator.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch_npu

from vllm_piton import ops
from vllm_piton.devices.ascend import stream_schedule
from vllm_piton.devices.ascend.attention_tasks import AttentionLauncher, GraphTasks, StagingBuffers
from vllm_piton.devices.ascend.buckets import thin_capture_sizes
from vllm_piton.devices.ascend.chips import Chip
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


class _Bucket(NamedTuple):
    """The ACL graphs of one capture size, and their FIA tasks."""

    tasks: GraphTasks
    # One per piece, or None for a piece that runs on the host.
    graphs: list[Any]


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
    if node.op is ops.apply_lora.overload:
        # Its only host tensor, the output bounds, never changes.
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


class AscendReplay:
    """Runs a captured graph on the NPU, from ACL graphs where they are valid for the step.

    `capacity` is the largest token count. `kernels_for` builds the kernel table for an attention
    launcher, so that capture can record FIA as updatable tasks.
    """

    def __init__(
        self,
        graph: Graph,
        capacity: int,
        chip: Chip,
        settings: Settings,
        allocate: Callable[[int], torch.Tensor],
        kernels_for: Callable[[AttentionLauncher], ops.Kernels],
    ) -> None:
        self._chip, self._kernels_for = chip, kernels_for
        node_limits = {
            node: _limits_of(chip, node) for node in graph.nodes if node.op in PER_REQUEST_OPS
        }
        reasons = {
            n: node_limits[n].why_not_capturable if n in node_limits else _why_on_host(n)
            for n in graph.nodes
        }
        on_host = {node for node, reason in reasons.items() if reason}
        replayed = [node for node, limits in node_limits.items() if not limits.why_not_capturable]
        self._task_count = sum(node.op is not ops.ssm_scan.overload for node in replayed)
        self._unit = next(
            (_tokens_per_unit(node) for node in node_limits if node.op in ATTENTION_OPS), 1
        )
        narrowest = min(replayed, key=lambda node: node_limits[node].max_query_len, default=None)
        self._narrowest = node_limits[narrowest] if narrowest else None
        self._narrowest_unit = _tokens_per_unit(narrowest) if narrowest else 1
        # A replay cannot notify the KV connector after each layer, so only decodes use graphs.
        if self._narrowest and any(node.op is ops.layer_written.overload for node in graph.nodes):
            self._narrowest = self._narrowest._replace(max_query_len=1)
        # Layers with the same lengths and the same limit are checked once.
        self._block_limits = {
            (requests.seq_lens.data_ptr(), limit): (requests, _tokens_per_unit(node), limit)
            for node, (requests, _, why_not_capturable, limit) in node_limits.items()
            if limit and not why_not_capturable
        }.values()
        self.max_query_len = self._narrowest.max_query_len if self._narrowest else 2**31

        side_nodes: set[Node] = set()
        if settings.multistream_overlap_shared_expert:
            graph, side_nodes = stream_schedule.with_shared_experts_first(graph, on_host)
        prefetching, prefetches = settings.weight_prefetch_config, {}
        if prefetching.enabled and chip.has("npu_prefetch"):
            main = [node for node in graph.nodes if node not in side_nodes]
            prefetches = stream_schedule.prefetches(main, prefetching.prefetch_ratio)

        runs = [list(nodes) for _, nodes in groupby(graph.nodes, on_host.__contains__)]
        placed = _outliving(graph, runs)
        self.plan = Plan(graph, capacity, allocate, only=placed)
        self._pieces = [
            _Piece(
                stream_schedule.schedule_nodes(nodes, side_nodes, prefetches, placed),
                nodes[0] in on_host,
            )
            for nodes in runs
        ]
        self._interpreter = Interpreter(self.plan)
        self._buckets: dict[int, _Bucket] = {}
        self._update_stream = torch_npu.npu.Stream()
        self.replay_nodes = [
            ReplayNode(item.node.name, partial(self._run_alone, item), reasons[item.node])
            for piece in self._pieces
            for item in piece.items
        ]

    def run(self, num_tokens: int) -> None:
        """Run one step: replay the ACL graphs of this size if valid, or else launch each node."""
        graphs = [None] * len(self._pieces)
        if (
            num_tokens in self._buckets
            and self._has_only_short_requests(num_tokens)
            and self._is_within_block_limits(num_tokens)
        ):
            tasks, graphs = self._buckets[num_tokens]
            tasks.update(self._update_stream)
        for piece, graph in zip(self._pieces, graphs, strict=True):
            if graph is None:
                self._interpreter.run(piece.items, num_tokens)
            else:
                graph.replay()

    def specialize(self, sizes: Sequence[int], pad: Callable[[int], object]) -> list[int]:
        """Capture ACL graphs for as many of `sizes` as the streams allow, and return those sizes.

        `pad(n)` fills the input buffers with a dummy step of n tokens.
        """
        max_count = self._chip.graph_streams // max(1, self._streams_of_a_bucket())
        # Warm up first: an operator's first run at a size may allocate and synchronize, which
        # capture forbids. Warm-up runs collectives, so it precedes anything that can fail on one
        # rank only.
        for num_tokens in reversed(sizes := thin_capture_sizes(sizes, max_count)):
            pad(num_tokens)
            for piece in self._pieces:
                if not piece.on_host:
                    self._interpreter.run(piece.items, num_tokens)
        while sizes := thin_capture_sizes(sizes, max_count):
            try:
                self._capture_all(sizes, pad)
                break
            except RuntimeError as error:
                self._buckets.clear()
                max_count = len(sizes) // 2
                _logger.warning(
                    "Piton falls back to %d ACL graph capture sizes: %s", max_count, str(error)
                )
            # An ACL graph releases its streams only when it is garbage collected.
            gc.collect()
        return sorted(self._buckets)

    def _streams_of_a_bucket(self) -> int:
        """Return an upper bound: each graph and each FIA task may take a new set of streams."""
        items = [item for piece in self._pieces if not piece.on_host for item in piece.items]
        prints = any(item.node.op is ops.device_print.overload for item in items)
        fetches = any(i.prefetch or i.node.op is ops.broadcast.overload for i in items)
        groups = {item.node.args[-1] for item in items if item.node.is_collective}
        streams = 1 + any(item.on_side_stream for item in items) + fetches + prints + len(groups)
        return streams * (sum(not piece.on_host for piece in self._pieces) + self._task_count)

    def _capture_all(self, sizes: Sequence[int], pad: Callable[[int], object]) -> None:
        """Capture the largest size first, so that smaller ones reuse its memory in the pool."""
        pool, staging = torch_npu.npu.graph_pool_handle(), StagingBuffers()
        for num_tokens in sorted(sizes, reverse=True):
            pad(num_tokens)
            # A graph has one FIA call per layer, and this size would need several.
            if not self._is_within_block_limits(num_tokens):
                continue
            tasks = GraphTasks(staging, num_tokens * self._unit, self.plan.arena.device)
            with ops.use_kernels(self._kernels_for(tasks)):
                graphs = [self._capture(piece, num_tokens, pool) for piece in self._pieces]
            self._buckets[num_tokens] = _Bucket(tasks, graphs)

    def _capture(self, piece: _Piece, num_tokens: int, pool: Any) -> Any:
        if piece.on_host:
            return None
        graph = torch_npu.npu.NPUGraph()
        # A capture that fails to begin or to end leaves its own stream current.
        restoring = torch_npu.npu.stream(torch_npu.npu.current_stream())
        with restoring, torch_npu.npu.graph(graph, pool=pool):
            self._interpreter.run(piece.items, num_tokens)
        return graph

    def _has_only_short_requests(self, num_tokens: int) -> bool:
        if self._narrowest is None:
            return True
        first, *others = self._narrowest.requests.runs(
            num_tokens * self._narrowest_unit, self._narrowest.max_query_len
        )
        return first.is_short and not others

    def _is_within_block_limits(self, num_tokens: int) -> bool:
        return all(
            requests.fits_block_limit(num_tokens * unit, limit)
            for requests, unit, limit in self._block_limits
        )

    def _run_alone(self, item: ScheduledNode, num_tokens: int) -> None:
        self._interpreter.issue(item, num_tokens)
        torch_npu.npu.synchronize()
