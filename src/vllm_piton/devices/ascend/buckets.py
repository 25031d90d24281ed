"""The row counts that get a graph. A step is padded to the next one."""

from collections.abc import Sequence
from itertools import pairwise

# Beyond this, the card and not the host sets a step's pace, so a graph gains little.
_MAX_CAPTURE_SIZE = 512


def default_capture_sizes(most_rows: int) -> list[int]:
    largest = min(most_rows, _MAX_CAPTURE_SIZE)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, _MAX_CAPTURE_SIZE, 32))
    return [*(size for size in sizes if size < largest), largest]


def _within(sizes: list[int], factor: float) -> list[int]:
    """As few as pad no step by more than `factor`, where the sizes allow that."""
    kept = [sizes[-1]]
    for size, below in pairwise([*reversed(sizes[:-1]), 0]):
        if kept[-1] > factor * (below + 1):
            kept.append(size)
    return kept[::-1]


def thin_capture_sizes(sizes: Sequence[int], most: int) -> list[int]:
    """The largest, and those others that keep the worst padding least."""
    kept = ordered = sorted(set(sizes))
    factor = 1.0
    while len(kept) > max(most, 1):
        factor *= 1.05
        kept = _within(ordered, factor)
    return kept[:most]
