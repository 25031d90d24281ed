"""How long a pass takes, by its rows, as measured while serving."""

from bisect import bisect_left
from collections import deque

_KEPT = 3
# In measurements. Contexts grow and neighbours come and go, so a cost must be measured anew.
_FRESH, _LIFETIME = 48, 256
# How far beyond the most rows that were measured more are hoped to be free.
_VENTURE = 1.25


def _class_of(rows: int) -> int:
    """Four for each doubling."""
    dropped = max(0, rows.bit_length() - 3)
    return rows >> dropped << dropped


class CostModel:
    def __init__(self) -> None:
        self._count = 0
        self._samples: dict[int, deque[tuple[float, int]]] = {}
        self._latest: dict[int, int] = {}
        self._rows: list[int] = []
        self._seconds: list[float] = []

    def add(self, rows: int, seconds: float) -> None:
        self._count += 1
        self._samples.setdefault(_class_of(rows), deque(maxlen=_KEPT)).append((seconds, rows))
        self._latest[_class_of(rows)] = self._count
        for old in [each for each, at in self._latest.items() if at < self._count - _LIFETIME]:
            del self._latest[old], self._samples[old]
        self._rows = []

    def is_fresh(self, rows: int) -> bool:
        return self._latest.get(_class_of(rows), -_FRESH) > self._count - _FRESH

    def __call__(self, rows: int) -> float:
        if not self._samples:
            return 0.0
        if not self._rows:
            self._fit()
        known, seconds = self._rows, self._seconds
        if (above := bisect_left(known, rows)) == len(known):
            return seconds[-1] * max(1, rows / (known[-1] * _VENTURE + 1))
        fewer, less = (known[above - 1], seconds[above - 1]) if above else (0, 0.0)
        return less + (seconds[above] - less) * (rows - fewer) / (known[above] - fewer)

    def _fit(self) -> None:
        """A disturbance only ever adds time. So the least counts, and neighbours bound a cost."""
        points = [min(self._samples[each]) for each in sorted(self._samples)]
        self._rows = rows = [count for _, count in points]
        self._seconds = seconds = [time for time, _ in points]
        for at in reversed(range(len(rows) - 1)):
            if self.is_fresh(rows[at + 1]):
                seconds[at] = min(seconds[at], seconds[at + 1])
        for at in range(1, len(rows)):
            less = seconds[at - 1]
            seconds[at] = min(max(less, seconds[at]), less * rows[at] / rows[at - 1])
