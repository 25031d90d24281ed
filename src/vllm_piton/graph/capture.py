"""Turns a forward pass into a graph that holds for every row count, or says why there is none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.graph.check import Checker, OneRowChecker
from vllm_piton.graph.folding import fold_constants
from vllm_piton.graph.ir import Graph, NotReplayableError
from vllm_piton.graph.trace import Recorder, Survey
from vllm_piton.graph.watch import Watcher

_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
# The inputs must have room for this many rows, or units, even if no step has as many.
MAX_TRACE_TOKENS = max(_PRIMES)


class Capture(NamedTuple):
    graph: Graph
    # Entry i tells whether a pass over i + 1 rows takes the path of the graph.
    replayable: np.ndarray


@torch.no_grad()
def capture(
    forward: Callable[[int], torch.Tensor],
    inputs: Sequence[torch.Tensor],
    capacity: int,
    idle: Callable[[int], None],
) -> Capture:
    """Only `inputs` change between calls of `forward`. `idle` fills that many rows of them."""
    idle(1)
    # The first pass also makes whatever the model makes lazily.
    with Survey() as survey:
        forward(1)
    # At a prime that divides no fixed size, a size is divisible by it only if it counts rows.
    rows = next((p for p in _PRIMES if all(size % p for size in survey.sizes if size)), None)
    if rows is None:
        raise NotReplayableError("has sizes that cannot be told from the row count")

    idle(rows)
    recorder = Recorder(rows, inputs, survey)
    with Watcher(rows, capacity, recorder) as watcher, recorder:
        result = forward(rows)
    output = recorder.view(result)

    graph = fold_constants(Graph(recorder.nodes, output))
    if not all(map(graph.is_constant, recorder.inspected)):
        raise NotReplayableError("branches on the values of a tensor")
    counts = np.flatnonzero(watcher.same_path) + 1
    if len(counts) < min(2, capacity):
        raise NotReplayableError("branches on the row count")

    def check(checker: Checker) -> None:
        idle(checker.rows)
        with checker:
            result = forward(checker.rows)
        checker.finish(output, result)

    # Operators and slices depend on sizes in ways that Python does not see, so try the ends too.
    holds = watcher.same_path
    if several := counts[counts > 1].tolist():
        check(Checker(several[0], recorder.nodes, compute=several[0] <= MAX_TRACE_TOKENS))
        check(Checker(several[-1], recorder.nodes, compute=False))
    try:
        check(OneRowChecker(recorder.nodes))
    except NotReplayableError:
        if not several:
            raise
        holds[0] = False
    return Capture(graph, holds)
