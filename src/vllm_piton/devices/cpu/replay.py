"""Graph replay on the CPU: one native call for each run of nodes between those left to torch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch

from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.collectives import Links
from vllm_piton.devices.cpu.lowering import record
from vllm_piton.devices.interface.device import MIN_THREADED_TOKENS
from vllm_piton.graph.ir import Node
from vllm_piton.graph.plan import Plan
from vllm_piton.graph.replay import ReplayNode
from vllm_piton.graph.tail import find_tail

Run = Callable[[int], None]
# Skipping the tail for fewer tokens saves less than moving the rows of the others takes.
_MIN_SKIPPED_TOKENS = 32


class CpuReplay:
    """The CPU's `Replay`: a native `Program` that serves every token count."""

    def __init__(
        self,
        plan: Plan,
        runtime: _native.Runtime,
        links: Links,
        on_all_cores: Callable[[Callable[[], None]], None],
    ) -> None:
        self.plan, self._links, self.max_query_len = plan, links, plan.capacity
        self._program, self._on_all_cores = _native.Program(runtime, plan.capacity), on_all_cores
        self._calls: dict[Node, range] = {}
        self.replay_nodes = [self._record_node(node) for node in plan.graph.nodes]
        self._runs = self._merged_runs(plan.graph.nodes)
        # A native kernel that mixes tokens reads the step's request boundaries.
        self._tail = find_tail(plan.graph, self._calls.__contains__)
        start = self._tail.start if self._tail else 0
        self._head_runs = self._merged_runs(plan.graph.nodes[:start])
        self._tail_runs = self._merged_runs(plan.graph.nodes[start:])
        self._has_host_nodes = any(node.why_on_host for node in self.replay_nodes)

    def run(self, num_tokens: int, wanted: Sequence[int] | None = None) -> None:
        if wanted is None or not self._tail or num_tokens - len(wanted) < _MIN_SKIPPED_TOKENS:
            self._run(self._runs, num_tokens)
            return
        self._run(self._head_runs, num_tokens)
        if not wanted:
            return
        indices, count = torch.tensor(wanted), len(wanted)
        for view in self._tail.inputs:
            rows = self.plan.tensor(view, num_tokens)
            rows[:count] = rows[indices]
        if start_view := self._tail.query_start_loc:
            starts = self.plan.tensor(start_view, num_tokens)
            of_step = starts.clone()
            starts.copy_(torch.searchsorted(indices, of_step))
            self._run(self._tail_runs, count)
            starts.copy_(of_step)
        else:
            self._run(self._tail_runs, count)
        rows = self.plan.tensor(self._tail.output, num_tokens)
        rows[indices] = rows[:count].clone()

    def _run(self, runs: Sequence[Run], num_tokens: int) -> None:
        def run_all() -> None:
            for run in runs:
                run(num_tokens)

        if self._has_host_nodes and num_tokens >= MIN_THREADED_TOKENS:
            self._on_all_cores(run_all)
        else:
            run_all()

    def run_unspecialized(self, num_tokens: int) -> None:
        """Do what `run` does: the CPU has no fixed-shape graphs."""
        self.run(num_tokens)

    def specialize(self, counts: Sequence[int], pad: Callable[[int], object]) -> list[int]:
        """Prepare nothing, since one program serves every token count."""
        return []

    def _record_node(self, node: Node) -> ReplayNode:
        first = len(self._program)
        try:
            record(node, self.plan, self._program, self._links)
        except ValueError as reason:
            return ReplayNode(node.name, self._on_host(node), str(reason))
        self._calls[node] = range(first, len(self._program))
        return ReplayNode(node.name, self._natively(self._calls[node]))

    def _merged_runs(self, all_nodes: Sequence[Node]) -> list[Run]:
        """Return the nodes as callables, with consecutive native nodes merged into one."""
        runs: list[Run] = []
        for native, group in groupby(all_nodes, self._calls.__contains__):
            nodes = list(group)
            if native:
                calls = range(self._calls[nodes[0]].start, self._calls[nodes[-1]].stop)
                runs.append(self._natively(calls))
            else:
                runs += map(self._on_host, nodes)
        return runs

    def _natively(self, calls: range) -> Run:
        program = self._program
        return lambda num_tokens: program.run(num_tokens, calls.start, calls.stop)

    def _on_host(self, node: Node) -> Run:
        plan = self.plan
        return lambda num_tokens: node.run(num_tokens, partial(plan.tensor, num_tokens=num_tokens))
