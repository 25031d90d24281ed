"""Decides whether an engine is frozen, from its ranks' reports and its answers to calls."""

FROZEN_SECONDS = 20
# An API server that was held up itself has heard nothing meanwhile, which says nothing of others.
_MAX_TICK_SECONDS = 2


class Liveness:
    """The signs of life of one engine. Its time passes only by `tick`."""

    def __init__(self) -> None:
        # Seconds since each rank's last report.
        self._silences: dict[int, float] = {}
        # Seconds since the engine has answered a call, or any rank has computed.
        self._stall = 0.0

    @property
    def num_ranks(self) -> int:
        """How many ranks have reported so far."""
        return len(self._silences)

    def tick(self, seconds: float) -> None:
        """Let `seconds` pass."""
        seconds = min(seconds, _MAX_TICK_SECONDS)
        self._stall += seconds
        self._silences = {rank: silence + seconds for rank, silence in self._silences.items()}

    def note_report(self, rank: int, is_computing: bool) -> None:
        """Record a report of a rank."""
        self._silences[rank] = 0
        if is_computing:
            self._stall = 0

    def note_answer(self) -> None:
        """Record that the engine's main loop has answered a call."""
        self._stall = 0

    def why_frozen(self) -> str | None:
        """Return why the engine counts as frozen, or None if it does not."""
        for rank, silence in self._silences.items():
            if silence > FROZEN_SECONDS:
                return f"its rank {rank} has not reported for {FROZEN_SECONDS} s"
        # Without any reports, a long step would look the same.
        if self._silences and self._stall > FROZEN_SECONDS:
            return f"it has neither answered nor computed for {FROZEN_SECONDS} s"
        return None
