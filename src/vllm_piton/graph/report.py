"""Describes a captured pass for people."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from vllm_piton.graph.replay import GraphedPass, ReplayNode
from vllm_piton.kv_cache.budget import format_bytes


def summary(graphed: GraphedPass) -> str:
    if not graphed.replayable.any():
        return f"not replayed, because it {graphed.why_eager}"
    rows = graphed.plan.capacity * graphed.token_multiple
    text = (
        f"{len(graphed.replay.replay_nodes)} nodes, {len(graphed.host_nodes)} on the host, "
        f"arena {format_bytes(graphed.plan.arena.nbytes)} for {rows} rows"
    )
    if graphed.buckets:
        text += f", device graphs for {', '.join(map(str, graphed.buckets))} rows"
    if graphed.why_eager:
        left_out = np.count_nonzero(~graphed.replayable)
        text += f"; {left_out} row counts are not replayed, because it {graphed.why_eager}"
    return text


def seconds_by_name(stages: Sequence[ReplayNode], rows: int, rounds: int) -> dict[str, float]:
    """The median time of a replay that goes to the stages of each name."""
    samples: dict[str, list[float]] = defaultdict(lambda: [0.0] * rounds)
    for index in range(rounds):
        for stage in stages:
            start = time.perf_counter()
            stage.run(rows)
            samples[stage.name][index] += time.perf_counter() - start
    return {name: statistics.median(times) for name, times in samples.items()}


def details(graphed: GraphedPass, timings: dict[str, dict[str, float]]) -> Iterator[str]:
    """`timings` has a column's title and its result of `seconds_by_name`."""
    for name, count in graphed.fusions.items():
        yield f"  fused {count} x {name}"
    for (name, reason), count in Counter(
        (s.name, s.why_on_host) for s in graphed.host_nodes
    ).items():
        yield f"  on the host {count} x {name}: {reason}"

    def line(name: str, count: object, cells: Iterator[str]) -> str:
        return f"  {name:<30}{count:>6}" + "".join(f"{cell:>20}" for cell in cells)

    yield ""
    yield line("kernel", "nodes", iter(timings))
    for name, count in Counter(stage.name for stage in graphed.replay.replay_nodes).items():
        yield line(name, count, (f"{each[name] * 1e3:.3f} ms" for each in timings.values()))
    totals = (f"{sum(each.values()) * 1e3:.3f} ms" for each in timings.values())
    yield line("all", len(graphed.replay.replay_nodes), totals)
