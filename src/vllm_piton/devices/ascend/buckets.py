"""ACL graph capture sizes: the token counts that get a graph. A step is padded to the next one."""

from collections.abc import Sequence
from itertools import pairwise

# Beyond this size a step is bound by the NPU and not by the host, so a graph gains little.
_MAX_CAPTURE_SIZE = 512


def default_capture_sizes(max_num_tokens: int) -> list[int]:
    """Return increasing capture sizes that end at `max_num_tokens`, or at 512 if that is less."""
    largest = min(max_num_tokens, _MAX_CAPTURE_SIZE)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, _MAX_CAPTURE_SIZE, 32))
    return [*(size for size in sizes if size < largest), largest]


def _within(sizes: list[int], factor: float) -> list[int]:
    """Return the fewest sizes that pad no step by more than `factor`, where `sizes` allow it."""
    kept = [sizes[-1]]
    for size, below in pairwise([*reversed(sizes[:-1]), 0]):
        if kept[-1] > factor * (below + 1):
            kept.append(size)
    return kept[::-1]


def thin_capture_sizes(sizes: Sequence[int], max_count: int) -> list[int]:
    """Return at most `max_count` sizes: the largest, and those that minimize the worst padding."""
    kept = ordered = sorted(set(sizes))
    factor = 1.0
    while len(kept) > max(max_count, 1):
        factor *= 1.05
        kept = _within(ordered, factor)
    return kept[:max_count]
