"""Replays a plan as one native call, or as one for each run of nodes between host nodes."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import groupby

from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.collectives import Links
from vllm_piton.devices.cpu.lowering import record
from vllm_piton.graph.ir import Node
from vllm_piton.graph.plan import Plan
from vllm_piton.graph.replay import ReplayNode

Run = Callable[[int], None]


class CpuReplay:
    def __init__(
        self,
        plan: Plan,
        runtime: _native.Runtime,
        links: Links,
        large_rows: int | None,
        large_ops: Container[object],
    ) -> None:
        """From `large_rows` rows on, the operators in `large_ops` go back through torch."""
        self.plan, self._links, self.max_query_len = plan, links, plan.capacity
        self._program = _native.Program(runtime, plan.capacity)
        self._calls: dict[Node, range] = {}
        self._large_rows, self._large_ops = large_rows or plan.capacity + 1, large_ops
        self.replay_nodes = [self._stage(node) for node in plan.graph.nodes]
        self._small = self._runs(lambda node: node in self._calls)
        self._large = self._runs(lambda node: node in self._calls and node.op not in large_ops)

    def run(self, rows: int) -> None:
        for run in self._small if rows < self._large_rows else self._large:
            run(rows)

    def specialize(self, counts: Sequence[int], pad: Callable[[int], object]) -> list[int]:
        """One program serves every row count."""
        return []

    def _stage(self, node: Node) -> ReplayNode:
        first = len(self._program)
        try:
            record(node, self.plan, self._program, self._links)
        except ValueError as reason:
            return ReplayNode(node.name, self._on_host(node), str(reason))
        self._calls[node] = range(first, len(self._program))
        small = self._natively(self._calls[node])
        large, large_rows = self._on_host(node), self._large_rows
        if node.op not in self._large_ops:
            return ReplayNode(node.name, small)
        return ReplayNode(node.name, lambda rows: small(rows) if rows < large_rows else large(rows))

    def _runs(self, is_native: Callable[[Node], bool]) -> list[Run]:
        runs: list[Run] = []
        for native, group in groupby(self.plan.graph.nodes, is_native):
            nodes = list(group)
            if native:
                calls = range(self._calls[nodes[0]].start, self._calls[nodes[-1]].stop)
                runs.append(self._natively(calls))
            else:
                runs += map(self._on_host, nodes)
        return runs

    def _natively(self, calls: range) -> Run:
        program = self._program
        return lambda rows: program.run(rows, calls.start, calls.stop)

    def _on_host(self, node: Node) -> Run:
        plan = self.plan
        return lambda rows: node.run(rows, partial(plan.tensor, rows=rows))
