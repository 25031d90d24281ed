"""A latency model of a forward pass by its number of tokens, measured while serving."""

from bisect import bisect_left
from collections import deque

_SAMPLES_PER_BUCKET = 3
# Ages, counted in measurements. Contexts grow and the host's load changes, so samples go stale.
_FRESH_AGE, _MAX_AGE = 48, 256
# A batch up to this many times the largest measured one is assumed to cost no more, so it is tried.
_EXPLORATION_FACTOR = 1.25


def _bucket(num_tokens: int) -> int:
    """Round down to one of four buckets per power of two."""
    shift = max(0, num_tokens.bit_length() - 3)
    return num_tokens >> shift << shift


class CostModel:
    """Estimates a forward pass's seconds from recent measurements: `costs(num_tokens)`."""

    def __init__(self) -> None:
        self._count = 0
        # By bucket: the latest samples as (seconds, num_tokens), and `_count` at the last one.
        self._samples: dict[int, deque[tuple[float, int]]] = {}
        self._latest: dict[int, int] = {}
        # The fitted curve. Empty `_sizes` mean that it must be fitted again.
        self._sizes: list[int] = []
        self._seconds: list[float] = []

    def add(self, num_tokens: int, seconds: float) -> None:
        """Record the time of one forward pass, and drop the buckets that have expired."""
        self._count += 1
        samples = self._samples.setdefault(_bucket(num_tokens), deque(maxlen=_SAMPLES_PER_BUCKET))
        samples.append((seconds, num_tokens))
        self._latest[_bucket(num_tokens)] = self._count
        for bucket in [b for b, count in self._latest.items() if count < self._count - _MAX_AGE]:
            del self._latest[bucket], self._samples[bucket]
        self._sizes = []

    def is_fresh(self, num_tokens: int) -> bool:
        """Return whether a pass of about `num_tokens` has been measured recently."""
        return self._latest.get(_bucket(num_tokens), -_FRESH_AGE) > self._count - _FRESH_AGE

    def __call__(self, num_tokens: int) -> float:
        """Estimate the seconds of a pass by linear interpolation, or 0 before any measurement."""
        if not self._samples:
            return 0.0
        if not self._sizes:
            self._fit()
        sizes, seconds = self._sizes, self._seconds
        if (above := bisect_left(sizes, num_tokens)) == len(sizes):
            return seconds[-1] * max(1, num_tokens / (sizes[-1] * _EXPLORATION_FACTOR + 1))
        x0, y0 = (sizes[above - 1], seconds[above - 1]) if above else (0, 0.0)
        return y0 + (seconds[above] - y0) * (num_tokens - x0) / (sizes[above] - x0)

    def _fit(self) -> None:
        """Fit a curve that never falls, and grows at most in proportion to the tokens.

        Noise only ever adds time, so each bucket contributes its fastest sample.
        """
        points = [min(self._samples[bucket]) for bucket in sorted(self._samples)]
        self._sizes = sizes = [size for _, size in points]
        self._seconds = seconds = [time for time, _ in points]
        for i in reversed(range(len(sizes) - 1)):
            if self.is_fresh(sizes[i + 1]):
                seconds[i] = min(seconds[i], seconds[i + 1])
        for i in range(1, len(sizes)):
            previous = seconds[i - 1]
            seconds[i] = min(max(previous, seconds[i]), previous * sizes[i] / sizes[i - 1])
