"""A forward pass that replays a plan wherever that is sure to equal running it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from vllm_piton.graph.capture import capture
from vllm_piton.graph.folding import drop_unused, tabulate_positions
from vllm_piton.graph.fusion import fuse
from vllm_piton.graph.ir import Graph, NotReplayableError, NumTokens, View
from vllm_piton.graph.plan import Plan


class ReplayNode(NamedTuple):
    """One node of a plan, as a device runs it."""

    name: str
    run: Callable[[int], None]
    why_on_host: str | None = None


class Replay(Protocol):
    plan: Plan
    # What `specialize` prepares holds for steps in which no request has more rows.
    max_query_len: int

    @property
    def replay_nodes(self) -> Sequence[ReplayNode]: ...

    def run(self, rows: int) -> None:
        """All the stages, as fast as the device can."""

    def specialize(self, counts: Sequence[int], pad: Callable[[int], object]) -> list[int]:
        """Prepares for some of these row counts, and returns those. `pad` fills the inputs."""


class Backend(Protocol):
    def build_replay(self, graph: Graph, capacity: int) -> Replay: ...


class Positions(NamedTuple):
    """The input that holds each row's position, which is below `limit`."""

    tensor: torch.Tensor
    limit: int


def _tabulated(graph: Graph, positions: Positions, unit: int) -> Graph:
    storage = positions.tensor.untyped_storage()
    for buffer in graph.readers:
        if buffer.storage is storage:
            view = View(buffer, positions.tensor.dtype, 0, (NumTokens(unit),), (1,))
            return tabulate_positions(graph, view, positions.limit)
    return graph


class GraphedPass:
    """The captured form of a pass, if it has one."""

    def __init__(
        self,
        forward: Callable[[int], torch.Tensor],
        inputs: Sequence[torch.Tensor],
        capacity: int,
        backend: Backend,
        positions: Positions | None = None,
        idle: Callable[[int], None] = lambda rows: None,
        token_multiple: int = 1,
        rewrite: Callable[[Graph], Graph] = lambda graph: graph,
    ) -> None:
        """The first three and `idle` are as for `capture`. `rewrite` is the last pass.

        All row counts are multiples of `unit`. The graph and its replay count in units.
        """
        self.token_multiple = token_multiple
        # The row counts that are worth padding a step to, in order.
        self.buckets: list[int] = []
        self.replayable = np.zeros(capacity // token_multiple, bool)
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
            # If the fault is the model's own, it comes up again when the pass runs eagerly.
            self.why_eager = f"cannot be traced ({error!r})"
            return
        if not self.replayable.all():
            self.why_eager = "branches on the row count"
        graph, self.fusions = fuse(
            drop_unused(_tabulated(graph, positions, token_multiple) if positions else graph)
        )
        self.replay = backend.build_replay(
            rewrite(graph), int(np.flatnonzero(self.replayable)[-1]) + 1
        )
        self.plan = self.replay.plan
        self.collectives = tuple(node.name for node in self.plan.graph.nodes if node.is_collective)
        self.host_nodes = [stage for stage in self.replay.replay_nodes if stage.why_on_host]

    def covers(self, rows: int) -> bool:
        units, rest = divmod(rows, self.token_multiple)
        return not rest and units <= len(self.replayable) and self.replayable[units - 1]

    def specialize(self, counts: Sequence[int], pad: Callable[[int], object]) -> None:
        whole = {count + -count % self.token_multiple for count in counts}
        if covered := [rows // self.token_multiple for rows in sorted(whole) if self.covers(rows)]:
            kept = self.replay.specialize(covered, lambda units: pad(units * self.token_multiple))
            self.buckets = [units * self.token_multiple for units in kept]

    def padded_num_tokens(self, rows: int) -> int:
        index = bisect_left(self.buckets, rows)
        return (
            self.buckets[index] if index < len(self.buckets) else rows + -rows % self.token_multiple
        )

    def __call__(self, rows: int) -> torch.Tensor:
        """The result lies in the arena, until the next call."""
        assert self.covers(rows)
        if torch.autograd.profiler._is_profiler_enabled:
            for stage in self.replay.replay_nodes:
                with torch.profiler.record_function(stage.name):
                    stage.run(rows // self.token_multiple)
        else:
            self.replay.run(rows // self.token_multiple)
        return self.result(rows)

    def result(self, rows: int) -> torch.Tensor:
        """Where a replay of that many rows leaves its result."""
        if rows not in self._results:
            self._results[rows] = self.plan.tensor(
                self.plan.graph.output, rows // self.token_multiple
            )
        return self._results[rows]
