"""Describes a captured graph, for the start-up log and `piton explain`."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from vllm_piton.graph.replay import GraphedPass, ReplayNode
from vllm_piton.kv_cache.budget import format_bytes


def summary(graphed: GraphedPass) -> str:
    """Return one line on the graph's nodes, its arena, and the steps that it cannot replay."""
    if not graphed.replayable.any():
        return f"not replayed, because it {graphed.why_eager}"
    num_tokens = graphed.plan.capacity * graphed.token_multiple
    text = (
        f"{len(graphed.replay.replay_nodes)} nodes, {len(graphed.host_nodes)} on the host, "
        f"arena {format_bytes(graphed.plan.arena.nbytes)} for {num_tokens} tokens"
    )
    if graphed.buckets:
        text += f", device graphs for {', '.join(map(str, graphed.buckets))} tokens"
    if graphed.why_eager:
        num_eager = np.count_nonzero(~graphed.replayable)
        text += f"; {num_eager} token counts are not replayed, because it {graphed.why_eager}"
    return text


def seconds_by_name(nodes: Sequence[ReplayNode], num_tokens: int, rounds: int) -> dict[str, float]:
    """Return the seconds that a replay spends in the nodes of each name: the median of `rounds`."""
    samples: dict[str, list[float]] = defaultdict(lambda: [0.0] * rounds)
    for index in range(rounds):
        for node in nodes:
            start = time.perf_counter()
            node.run(num_tokens)
            samples[node.name][index] += time.perf_counter() - start
    return {name: statistics.median(times) for name, times in samples.items()}


def details(graphed: GraphedPass, timings: dict[str, dict[str, float]]) -> Iterator[str]:
    """Yield report lines: the fusions, the nodes on the host, and a table of kernel times.

    `timings` maps each column's title to a result of `seconds_by_name`.
    """
    for name, count in graphed.fusions.items():
        yield f"  fused {count} x {name}"
    for (name, reason), count in Counter(
        (node.name, node.why_on_host) for node in graphed.host_nodes
    ).items():
        yield f"  on the host {count} x {name}: {reason}"

    def line(name: str, count: object, cells: Iterator[str]) -> str:
        return f"  {name:<30}{count:>6}" + "".join(f"{cell:>20}" for cell in cells)

    yield ""
    yield line("kernel", "nodes", iter(timings))
    for name, count in Counter(node.name for node in graphed.replay.replay_nodes).items():
        yield line(name, count, (f"{seconds[name] * 1e3:.3f} ms" for seconds in timings.values()))
    totals = (f"{sum(seconds.values()) * 1e3:.3f} ms" for seconds in timings.values())
    yield line("all", len(graphed.replay.replay_nodes), totals)
