"""Choose a small set of engines in which each allowed pair of choices occurs at least once."""

import random
from functools import cache
from itertools import combinations, product

from tests.pairwise.axes import AXES, can_be_built, conflicts_in

DEFAULTS = {axis: next(iter(choices)) for axis, choices in AXES.items()}
# The axes on which one choice may be a precondition of another.
_ENABLING = "family", "tp", "dp", "pcp", "sp", "shared expert dp"
_QUANTIZED_ACTIVATIONS = {("weights", "w8a8"), ("int8 kv", "on")}


def _cases_with(pair):
    free = [axis for axis in _ENABLING if axis not in dict(pair)]
    for names in product(*(AXES[axis] for axis in free)):
        yield DEFAULTS | dict(zip(free, names, strict=True)) | dict(pair)


@cache
def _all_pairs():
    choices = [(axis, name) for axis in AXES for name in AXES[axis]]
    return [pair for pair in combinations(choices, 2) if pair[0][0] != pair[1][0]]


def _obstacles(case):
    return len(conflicts_in(case)), not can_be_built(case)


@cache
def refused():
    """Return the pairs that are refused whatever the other choices, each with its simplest case."""
    return {
        pair: min(_cases_with(pair), key=_obstacles)
        for pair in _all_pairs()
        if all(map(conflicts_in, _cases_with(pair)))
    }


def allowed():
    return [pair for pair in _all_pairs() if pair not in refused()]


def is_inexact(case):
    """Return whether the case quantizes activations or the KV cache, and so has a wider bound."""
    return not _QUANTIZED_ACTIVATIONS.isdisjoint(case.items())


def _pairs_covered_by(case):
    """An inexact case has a wider bound, so it counts only for the pairs that make it inexact."""
    pairs = set(combinations(case.items(), 2))
    return (
        {x for x in pairs if not _QUANTIZED_ACTIVATIONS.isdisjoint(x)}
        if is_inexact(case)
        else pairs
    )


def _works(case):
    return can_be_built(case) and not conflicts_in(case)


def _best_case(pair, uncovered, rng):
    """Find a case with `pair` that covers many uncovered pairs, by greedy local search."""
    starts = list(filter(_works, _cases_with(pair)))
    assert starts, f"{pair} is allowed, but no engine can be built with it"
    best, best_count = None, 0
    for case in rng.choices(starts, k=8):
        count, changes = (
            len(_pairs_covered_by(case) & uncovered),
            [(x, y) for x in AXES for y in AXES[x]],
        )
        for axis, name in rng.sample(changes * 2, 2 * len(changes)):
            covered = _pairs_covered_by(other := case | {axis: name}) & uncovered
            if len(covered) >= count and pair in covered and _works(other):
                case, count = other, len(covered)
        if count > best_count:
            best, best_count = case, count
    return best


@cache
def cases():
    """Return the engines of the design. They are the same in every run."""
    rng, uncovered, chosen = random.Random(0), set(allowed()), []
    # The rarest choices first.
    for pair in sorted(allowed(), key=lambda x: -len(AXES[x[0][0]]) * len(AXES[x[1][0]])):
        if pair in uncovered:
            chosen.append(_best_case(pair, uncovered, rng))
            uncovered -= _pairs_covered_by(chosen[-1])
    return chosen


def name_of(case):
    changed = (
        (axis, name) for axis, name in case.items() if name != DEFAULTS[axis] or axis == "family"
    )
    return "-".join(axis.replace(" ", "_") if name == "on" else name for axis, name in changed)
