"""Tells a worker that is in a long step from one that is stuck, by its use of the CPU."""

import time
from contextlib import suppress

import psutil

# Of one core. An idle worker's background threads take under 1%.
_MIN_CPU_SHARE = 0.03
_STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP


def _other_threads_seconds() -> float:
    return time.process_time() - time.thread_time()


class Activity:
    """Watches the CPU time of all threads of this process but the one that uses this object."""

    def __init__(self, is_child_of_engine: bool) -> None:
        self._engine = psutil.Process().parent() if is_child_of_engine else None
        self._time, self._cpu_seconds = time.monotonic(), _other_threads_seconds()

    def is_computing(self) -> bool:
        """Return whether the process has computed, for a running engine, since the last call."""
        then, used_then = self._time, self._cpu_seconds
        self._time, self._cpu_seconds = time.monotonic(), _other_threads_seconds()
        is_busy = self._cpu_seconds - used_then > _MIN_CPU_SHARE * (self._time - then)
        return is_busy and not self._is_engine_stopped()

    def _is_engine_stopped(self) -> bool:
        with suppress(psutil.Error):
            return bool(self._engine and self._engine.status() in _STOPPED)
        return False
