"""Decides whether a stored prefix is loaded or computed, by the speed that each has shown."""

from collections import deque

_NUM_SAMPLES = 4
# The time of fewer tokens is mostly overhead.
_MIN_SAMPLE_TOKENS = 64
# A load is skipped only if computing would save this much. Less is within the samples' noise.
_MIN_SAVED_SECONDS = 0.25
# A load that fails after this long has met a store that hangs.
_HUNG_SECONDS = 5
# A slow store gets another chance after this long.
_RETRY_SECONDS = 60


class LoadPolicy:
    """Compares the best of the last few loads with the best of the last few prefills, per token.

    Times are those of `time.monotonic`.
    """

    def __init__(self) -> None:
        self._load_costs: deque[float] = deque(maxlen=_NUM_SAMPLES)
        self._prefill_costs: deque[float] = deque(maxlen=_NUM_SAMPLES)
        self._retry_at = self._hung_until = 0.0

    def record_load(self, num_tokens: int, began: float, ended: float) -> None:
        """Note the time of a successful load."""
        if num_tokens >= _MIN_SAMPLE_TOKENS:
            self._load_costs.append((ended - began) / num_tokens)
            self._retry_at = ended + _RETRY_SECONDS

    def record_failure(self, began: float, ended: float) -> None:
        """Note the time of a failed load."""
        if ended - began >= _HUNG_SECONDS:
            self._hung_until = ended + _RETRY_SECONDS

    def record_prefill(self, num_tokens: int, began: float, ended: float) -> None:
        """Note the time in which a request's uncached tokens were computed."""
        if num_tokens >= _MIN_SAMPLE_TOKENS:
            self._prefill_costs.append((ended - began) / num_tokens)

    def should_load(self, num_tokens: int, now: float) -> bool:
        """Return False if computing `num_tokens` would be clearly faster than loading them."""
        if now < self._hung_until:
            return False
        if now >= self._retry_at or not self._prefill_costs:
            return True
        saved = num_tokens * (min(self._load_costs) - min(self._prefill_costs))
        return saved < _MIN_SAVED_SECONDS
