"""Counts a rank's steps, and adds up the time that they spend in each phase."""

from time import perf_counter

PHASES = "prepare", "encoder", "forward", "logits", "sample", "draft", "kv_transfer"
# A step is "prefill" if any request has more tokens in it than a decode with all its drafts.
KINDS = "decode", "prefill", "empty"


class StepClock:
    """A stopwatch for the thread that runs the steps. Any thread may read its totals."""

    def __init__(self, max_decode_len: int) -> None:
        self._max_decode_len = max_decode_len
        # No key is ever added, so a reader needs no lock.
        self.seconds = {kind: dict.fromkeys(PHASES, 0.0) for kind in KINDS}
        self.counts = {kind: {"replayed": 0, "eager": 0} for kind in KINDS if kind != "empty"}
        self._kind, self._seconds, self._last = "empty", self.seconds["empty"], 0.0

    def start(self, max_query_len: int) -> None:
        """Begin a step in which the request with the most tokens has `max_query_len` of them."""
        if max_query_len > self._max_decode_len:
            self._kind = "prefill"
        else:
            self._kind = "decode" if max_query_len else "empty"
        self._seconds, self._last = self.seconds[self._kind], perf_counter()

    def resume(self) -> float:
        """Count the time since the last call towards no phase, and return `perf_counter()`."""
        self._last = perf_counter()
        return self._last

    def lap(self, phase: str) -> None:
        """Add the time since the last call to `phase`."""
        now = perf_counter()
        self._seconds[phase] += now - self._last
        self._last = now

    def count(self, is_replayed: bool) -> None:
        """Count the step, which has tokens, as replayed from a graph or as run eagerly."""
        self.counts[self._kind]["replayed" if is_replayed else "eager"] += 1
