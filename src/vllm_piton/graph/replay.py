"""Graph replay: `GraphedPass` captures and optimizes a forward pass, and replays it on a device."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from vllm_piton import ops
from vllm_piton.graph.capture import capture
from vllm_piton.graph.folding import drop_unused, tabulate_positions
from vllm_piton.graph.fusion import fuse
from vllm_piton.graph.ir import Graph, Node, NotReplayableError, NumTokens, View
from vllm_piton.graph.plan import Plan


class ReplayNode(NamedTuple):
    """One graph node as a device runs it. `why_on_host` says why it falls back to torch, if so."""

    name: str
    run: Callable[[int], None]
    why_on_host: str | None = None


class Replay(Protocol):
    """A device's executor for one graph."""

    plan: Plan
    # The graphs that `specialize` prepares are valid only if no request has more query tokens.
    max_query_len: int

    @property
    def replay_nodes(self) -> Sequence[ReplayNode]:
        """The nodes in order, each callable on its own for profiling and `piton explain`."""

    def run(self, num_tokens: int, wanted: Sequence[int] | None = None) -> None:
        """Run the graph as fast as the device can.

        If `wanted` lists the last tokens of some requests, in order, only their rows count.
        """

    def run_unspecialized(self, num_tokens: int) -> None:
        """Run the whole graph, but not by a fixed-shape graph of `specialize`."""

    def specialize(self, counts: Sequence[int], pad: Callable[[int], object]) -> list[int]:
        """Prepare fixed-shape graphs for some of the token counts `counts`, and return which.

        `pad(num_tokens)` fills the inputs with dummy tokens.
        """


class Backend(Protocol):
    """The part of `Device` that graph mode needs."""

    def build_replay(self, graph: Graph, capacity: int) -> Replay:
        """Allocate the graph's buffers for `capacity` tokens, and return its executor."""


class Positions(NamedTuple):
    """The input buffer that holds each token's position, which is below `limit`."""

    tensor: torch.Tensor
    limit: int


def _tabulated(graph: Graph, positions: Positions, token_multiple: int) -> Graph:
    storage = positions.tensor.untyped_storage()
    for buffer in graph.readers:
        if buffer.storage is storage:
            view = View(buffer, positions.tensor.dtype, 0, (NumTokens(token_multiple),), (1,))
            return tabulate_positions(graph, view, positions.limit)
    return graph


def gemm_weight_of(node: Node, plan: Plan) -> ops.PackedWeight | None:
    """Return the weight of a linear layer's node, with tensors in place of its views."""
    if node.op not in (ops.linear.overload, ops.gated_linear.overload):
        return None
    return node.args[1].map_tensors(lambda view: plan.tensor(view, plan.capacity))


class GraphedPass:
    """A forward pass with its captured graph. `covers` says which steps can be replayed."""

    def __init__(
        self,
        forward: Callable[[int], torch.Tensor],
        inputs: Sequence[torch.Tensor],
        capacity: int,
        backend: Backend,
        positions: Positions | None = None,
        idle: Callable[[int], None] = lambda num_tokens: None,
        token_multiple: int = 1,
        rewrite: Callable[[Graph], Graph] = lambda graph: graph,
    ) -> None:
        """Capture `forward`. If that fails, `why_eager` says why and no step is covered.

        `forward`, `inputs`, `capacity` and `idle` are as for `capture`. `rewrite` is the last graph
        pass. All token counts are multiples of `token_multiple`, and the graph and its `Replay`
        count in units of that many tokens.
        """
        self.token_multiple = token_multiple
        # The token counts that a step is padded up to, in ascending order.
        self.buckets: list[int] = []
        self.replayable = np.zeros(capacity // token_multiple, bool)
        # `replayable` as bytes, since a call of numpy costs a decode step microseconds.
        self._covered = b""
        self.why_eager: str | None = None
        self.fusions: Counter[str] = Counter()
        self.host_nodes: list[ReplayNode] = []
        self.collectives: tuple[str, ...] = ()
        self._results: dict[int, torch.Tensor] = {}
        try:
            graph, self.replayable = capture(
                lambda n: forward(n * token_multiple),
                inputs,
                capacity // token_multiple,
                lambda n: idle(n * token_multiple),
            )
        except NotReplayableError as error:
            self.why_eager = str(error)
            return
        except Exception as error:
            # An error in the model itself is raised again when the pass runs eagerly.
            self.why_eager = f"cannot be traced ({error!r})"
            return
        self._covered = self.replayable.tobytes()
        if not self.replayable.all():
            self.why_eager = "branches on the token count"
        graph, self.fusions = fuse(
            drop_unused(_tabulated(graph, positions, token_multiple) if positions else graph)
        )
        self.replay = backend.build_replay(
            rewrite(graph), int(np.flatnonzero(self.replayable)[-1]) + 1
        )
        self.plan = self.replay.plan
        self.collectives = tuple(node.name for node in self.plan.graph.nodes if node.is_collective)
        self.host_nodes = [node for node in self.replay.replay_nodes if node.why_on_host]

    @property
    def computes_in_torch(self) -> bool:
        """Whether torch computes any of the pass. Notifying the KV connector computes nothing."""
        signal = ops.layer_written.overload.name()
        return bool(self.why_eager) or any(node.name != signal for node in self.host_nodes)

    def covers(self, num_tokens: int) -> bool:
        """Return whether a step of `num_tokens` can be replayed."""
        units, rest = divmod(num_tokens, self.token_multiple)
        return not rest and 0 < units <= len(self._covered) and self._covered[units - 1] == 1

    def specialize(self, counts: Sequence[int], pad: Callable[[int], object]) -> None:
        """Have the device prepare fixed-shape graphs for the token counts, and set `buckets`."""
        rounded_up = {count + -count % self.token_multiple for count in counts}
        if covered := [
            num_tokens // self.token_multiple
            for num_tokens in sorted(rounded_up)
            if self.covers(num_tokens)
        ]:
            kept = self.replay.specialize(covered, lambda units: pad(units * self.token_multiple))
            self.buckets = [units * self.token_multiple for units in kept]

    def padded_num_tokens(self, num_tokens: int) -> int:
        """Round `num_tokens` up to the next bucket, or else to a multiple of `token_multiple`."""
        index = bisect_left(self.buckets, num_tokens)
        return (
            self.buckets[index]
            if index < len(self.buckets)
            else num_tokens + -num_tokens % self.token_multiple
        )

    def __call__(
        self, num_tokens: int, specialized: bool = True, wanted: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Replay the graph. The result is a view of the arena, valid until the next call.

        Unless `specialized`, no fixed-shape graph is used, even if `num_tokens` is a bucket.
        `wanted` is as in `Replay.run`.
        """
        assert self.covers(num_tokens)
        if torch.autograd.profiler._is_profiler_enabled:
            for node in self.replay.replay_nodes:
                with torch.profiler.record_function(node.name):
                    node.run(num_tokens // self.token_multiple)
        elif specialized:
            self.replay.run(
                num_tokens // self.token_multiple, wanted if self.token_multiple == 1 else None
            )
        else:
            self.replay.run_unspecialized(num_tokens // self.token_multiple)
        return self.result(num_tokens)

    def result(self, num_tokens: int) -> torch.Tensor:
        """Return the view of the arena in which a replay of `num_tokens` leaves its result."""
        if num_tokens not in self._results:
            self._results[num_tokens] = self.plan.tensor(
                self.plan.graph.output, num_tokens // self.token_multiple
            )
        return self._results[num_tokens]
