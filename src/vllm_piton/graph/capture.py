"""Graph capture: traces a forward pass into one graph for all token counts, or says why not."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.graph.check import Checker, OneTokenChecker
from vllm_piton.graph.folding import fold_constants
from vllm_piton.graph.ir import Graph, NotReplayableError
from vllm_piton.graph.trace import Recorder, Survey
from vllm_piton.graph.watch import Watcher

_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
# The input buffers must hold this many tokens (times `token_multiple`), even if no step has as
# many.
MAX_TRACE_TOKENS = max(_PRIMES)

_capturing = ContextVar("piton_capturing", default=False)


class Capture(NamedTuple):
    """A captured graph, and the token counts for which replaying it is valid."""

    graph: Graph
    # Entry i is True if a forward pass over i + 1 tokens takes the same path as the graph.
    replayable: np.ndarray


def is_capturing() -> bool:
    """Return whether `capture` is running the current forward pass."""
    return _capturing.get()


@contextmanager
def _while_capturing() -> Iterator[None]:
    token = _capturing.set(True)
    try:
        yield
    finally:
        _capturing.reset(token)


@torch.no_grad()
@_while_capturing()
def capture(
    forward: Callable[[int], torch.Tensor],
    inputs: Sequence[torch.Tensor],
    capacity: int,
    idle: Callable[[int], None],
) -> Capture:
    """Capture `forward(num_tokens)` for 1 to `capacity` tokens, or raise NotReplayableError.

    Only the tensors in `inputs` may change between calls of `forward`. `idle(num_tokens)` fills
    them with that many dummy tokens.
    """
    idle(1)
    # The first pass also creates whatever the model initializes lazily.
    with Survey() as survey:
        forward(1)
    # Trace at a prime that divides no fixed size. A size is then divisible by that prime only if it
    # scales with the token count.
    num_tokens = next((p for p in _PRIMES if all(size % p for size in survey.sizes if size)), None)
    if num_tokens is None:
        raise NotReplayableError("has fixed sizes that look like multiples of the token count")

    idle(num_tokens)
    recorder = Recorder(num_tokens, inputs, survey)
    with Watcher(num_tokens, capacity, recorder) as watcher, recorder:
        result = forward(num_tokens)
    output = recorder.view(result)

    graph = fold_constants(Graph(recorder.nodes, output))
    if not all(map(graph.is_constant, recorder.inspected)):
        raise NotReplayableError("branches on the values of a tensor")
    token_counts = np.flatnonzero(watcher.same_path) + 1
    if len(token_counts) < min(2, capacity):
        raise NotReplayableError("branches on the token count")

    def check(checker: Checker) -> None:
        idle(checker.num_tokens)
        with checker:
            result = forward(checker.num_tokens)
        checker.finish(output, result)

    # Operators and slices depend on sizes in ways that Python does not see, so also check the
    # smallest and the largest token count.
    replayable = watcher.same_path
    if above_one := token_counts[token_counts > 1].tolist():
        check(Checker(above_one[0], recorder.nodes, compute=above_one[0] <= MAX_TRACE_TOKENS))
        check(Checker(above_one[-1], recorder.nodes, compute=False))
    try:
        check(OneTokenChecker(recorder.nodes))
    except NotReplayableError:
        if not above_one:
            raise
        replayable[0] = False
    return Capture(graph, replayable)
