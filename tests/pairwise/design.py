"""Chooses engines so that each allowed pair of choices meets in one of them."""

import random
from functools import cache
from itertools import combinations, product

from tests.pairwise.axes import AXES, can_be_built, conflicts_in

PLAIN = {axis: next(iter(choices)) for axis, choices in AXES.items()}
# What one choice may need of the others.
_ENABLING = "family", "tp", "dp", "pcp", "sp", "shared"
_ROUNDING = {("weights", "w8a8"), ("int8 cache", "on")}


def _rows_with(pair):
    free = [axis for axis in _ENABLING if axis not in dict(pair)]
    for names in product(*(AXES[axis] for axis in free)):
        yield PLAIN | dict(zip(free, names, strict=True)) | dict(pair)


@cache
def _all_pairs():
    choices = [(axis, name) for axis in AXES for name in AXES[axis]]
    return [pair for pair in combinations(choices, 2) if pair[0][0] != pair[1][0]]


def _obstacles(row):
    return len(conflicts_in(row)), not can_be_built(row)


@cache
def refused():
    """The pairs that the table refuses whatever the other choices, each with its simplest row."""
    return {
        pair: min(_rows_with(pair), key=_obstacles)
        for pair in _all_pairs()
        if all(map(conflicts_in, _rows_with(pair)))
    }


def allowed():
    return [pair for pair in _all_pairs() if pair not in refused()]


def is_rounded(row):
    return not _ROUNDING.isdisjoint(row.items())


def _shown_by(row):
    """A rounding loosens the oracle's bound, so such a row counts only for pairs that have it."""
    pairs = set(combinations(row.items(), 2))
    return {x for x in pairs if not _ROUNDING.isdisjoint(x)} if is_rounded(row) else pairs


def _works(row):
    return can_be_built(row) and not conflicts_in(row)


def _best_row(pair, left, chance):
    """From a row that has the pair, by changing one choice at a time while that shows more."""
    starts = list(filter(_works, _rows_with(pair)))
    assert starts, f"{pair} is allowed, but no engine can be built with it"
    best, most = None, 0
    for row in chance.choices(starts, k=8):
        count, changes = len(_shown_by(row) & left), [(x, y) for x in AXES for y in AXES[x]]
        for axis, name in chance.sample(changes * 2, 2 * len(changes)):
            shown = _shown_by(other := row | {axis: name}) & left
            if len(shown) >= count and pair in shown and _works(other):
                row, count = other, len(shown)
        if count > most:
            best, most = row, count
    return best


@cache
def rows():
    chance, left, chosen = random.Random(0), set(allowed()), []
    # The rarest choices first.
    for pair in sorted(allowed(), key=lambda x: -len(AXES[x[0][0]]) * len(AXES[x[1][0]])):
        if pair in left:
            chosen.append(_best_row(pair, left, chance))
            left -= _shown_by(chosen[-1])
    return chosen


def name_of(row):
    changed = (
        (axis, name) for axis, name in row.items() if name != PLAIN[axis] or axis == "family"
    )
    return "-".join(axis.replace(" ", "_") if name == "on" else name for axis, name in changed)
