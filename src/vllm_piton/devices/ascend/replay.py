"""Replays a plan as NPU graphs: for each size bucket, one for each run between host nodes.

A step that no graph holds for runs the same plan node by node.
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
    items: list[ScheduledNode]
    on_host: bool


class _Bucket(NamedTuple):
    tasks: GraphTasks
    # None for a piece on the host.
    graphs: list[Any]


def _reach(chip: Chip, node: Node) -> CaptureLimits:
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
        return "it is no operator of torch or of Piton"
    if node.op is ops.apply_lora.overload:
        return None  # Its bounds on the host never change.
    storages = (view.buffer.storage for view in node.reads if view.shape)
    devices = (*(each.device for each in storages if each is not None), node.kwargs.get("device"))
    return "it uses the host's memory" if torch.device("cpu") in devices else None


def _outliving(graph: Graph, pieces: Sequence[Sequence[Node]]) -> set[Buffer]:
    """The temporaries that need a fixed address, since more than one piece uses them."""
    piece_of = [*(nth for nth, nodes in enumerate(pieces) for _ in nodes), len(pieces)]
    spans = buffer_lifetimes(graph).items()
    return {buffer for buffer, (first, last) in spans if piece_of[first] != piece_of[last]}


class AscendReplay:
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
        reaches = {node: _reach(chip, node) for node in graph.nodes if node.op in PER_REQUEST_OPS}
        reasons = {
            n: reaches[n].why_not_capturable if n in reaches else _why_on_host(n)
            for n in graph.nodes
        }
        on_host = {node for node, reason in reasons.items() if reason}
        replayed = [node for node, reach in reaches.items() if not reach.why_not_capturable]
        self._task_count = sum(node.op is not ops.ssm_scan.overload for node in replayed)
        self._unit = next(
            (_tokens_per_unit(node) for node in reaches if node.op in ATTENTION_OPS), 1
        )
        narrowest = min(replayed, key=lambda node: reaches[node].max_query_len, default=None)
        self._narrowest = reaches[narrowest] if narrowest else None
        self._narrowest_unit = _tokens_per_unit(narrowest) if narrowest else 1
        # A graph would not tell of each layer as it is written, so it is kept for decoding.
        if self._narrowest and any(node.op is ops.layer_written.overload for node in graph.nodes):
            self._narrowest = self._narrowest._replace(max_query_len=1)
        # Layers with the same lengths and the same limit are checked once.
        self._block_limits = {
            (requests.seq_lens.data_ptr(), limit): (requests, _tokens_per_unit(node), limit)
            for node, (requests, _, why_never, limit) in reaches.items()
            if limit and not why_never
        }.values()
        self.max_query_len = self._narrowest.max_query_len if self._narrowest else 2**31

        aside: set[Node] = set()
        if settings.multistream_overlap_shared_expert:
            graph, aside = stream_schedule.with_shared_experts_first(graph, on_host)
        prefetching, ahead = settings.weight_prefetch_config, {}
        if prefetching.enabled and chip.has("npu_prefetch"):
            main = [node for node in graph.nodes if node not in aside]
            ahead = stream_schedule.prefetches(main, prefetching.prefetch_ratio)

        runs = [list(nodes) for _, nodes in groupby(graph.nodes, on_host.__contains__)]
        placed = _outliving(graph, runs)
        self.plan = Plan(graph, capacity, allocate, only=placed)
        self._pieces = [
            _Piece(stream_schedule.schedule_nodes(nodes, aside, ahead, placed), nodes[0] in on_host)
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

    def run(self, rows: int) -> None:
        graphs = [None] * len(self._pieces)
        if (
            rows in self._buckets
            and self._has_only_short_requests(rows)
            and self._is_within_block_limits(rows)
        ):
            tasks, graphs = self._buckets[rows]
            tasks.update(self._update_stream)
        for piece, graph in zip(self._pieces, graphs, strict=True):
            if graph is None:
                self._interpreter.run(piece.items, rows)
            else:
                graph.replay()

    def specialize(self, counts: Sequence[int], pad: Callable[[int], object]) -> list[int]:
        most = self._chip.graph_streams // max(1, self._streams_of_a_bucket())
        # An operator's first run at a size may allocate and wait, which a capture cannot. These
        # runs make collectives, so they come before anything that may fail on one rank alone.
        for rows in reversed(counts := thin_capture_sizes(counts, most)):
            pad(rows)
            for piece in self._pieces:
                if not piece.on_host:
                    self._interpreter.run(piece.items, rows)
        while counts := thin_capture_sizes(counts, most):
            try:
                self._capture_all(counts, pad)
                break
            except RuntimeError as error:
                self._buckets.clear()
                most = len(counts) // 2
                _logger.warning("Piton falls back to %d sizes of NPU graph: %s", most, str(error))
            # A graph gives its streams back when it is collected.
            gc.collect()
        return sorted(self._buckets)

    def _streams_of_a_bucket(self) -> int:
        """At worst, each graph and each attention task in it starts all its streams anew."""
        items = [item for piece in self._pieces if not piece.on_host for item in piece.items]
        prints = any(item.node.op is ops.device_print.overload for item in items)
        fetches = any(i.prefetch or i.node.op is ops.broadcast.overload for i in items)
        groups = {item.node.args[-1] for item in items if item.node.is_collective}
        streams = 1 + any(item.on_side_stream for item in items) + fetches + prints + len(groups)
        return streams * (sum(not piece.on_host for piece in self._pieces) + self._task_count)

    def _capture_all(self, counts: Sequence[int], pad: Callable[[int], object]) -> None:
        """Largest first, so that the others find room in what it has left in the pool."""
        pool, staging = torch_npu.npu.graph_pool_handle(), StagingBuffers()
        for rows in sorted(counts, reverse=True):
            pad(rows)
            # A graph has one attention call for each layer, and this count would need several.
            if not self._is_within_block_limits(rows):
                continue
            tasks = GraphTasks(staging, rows * self._unit, self.plan.arena.device)
            with ops.use_kernels(self._kernels_for(tasks)):
                graphs = [self._capture(piece, rows, pool) for piece in self._pieces]
            self._buckets[rows] = _Bucket(tasks, graphs)

    def _capture(self, piece: _Piece, rows: int, pool: Any) -> Any:
        if piece.on_host:
            return None
        graph = torch_npu.npu.NPUGraph()
        # A capture that fails to begin or to end leaves its own stream current.
        restoring = torch_npu.npu.stream(torch_npu.npu.current_stream())
        with restoring, torch_npu.npu.graph(graph, pool=pool):
            self._interpreter.run(piece.items, rows)
        return graph

    def _has_only_short_requests(self, rows: int) -> bool:
        if self._narrowest is None:
            return True
        first, *others = self._narrowest.requests.runs(
            rows * self._narrowest_unit, self._narrowest.max_query_len
        )
        return first.is_short and not others

    def _is_within_block_limits(self, rows: int) -> bool:
        return all(
            requests.fits_block_limit(rows * unit, limit)
            for requests, unit, limit in self._block_limits
        )

    def _run_alone(self, item: ScheduledNode, rows: int) -> None:
        self._interpreter.issue(item, rows)
        torch_npu.npu.synchronize()
