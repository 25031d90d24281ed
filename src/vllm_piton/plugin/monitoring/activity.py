"""Tells an engine that is in a long step from one that is stuck, by its use of the CPU."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

# Shares of one core. An engine core has the higher bar, since it polls as it waits for its workers.
_MIN_WORKER_SHARE, _MIN_CORE_SHARE = 0.03, 0.25
_STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP


class _Reading(NamedTuple):
    time: float
    # By thread ID.
    worker_seconds: dict[int, float]
    core_seconds: float
    is_core_stopped: bool


def other_python_threads_seconds() -> dict[int, float]:
    """Return the CPU time of each other Python thread, by its ID.

    A step always has one at work. Idle gloo threads poll, and together would pass for a step.
    """
    seconds = {}
    for thread in threading.enumerate():
        if thread.native_id and thread is not threading.current_thread():
            # Linux's clock of a thread. `pthread_getcpuclockid` may crash once that has ended.
            with suppress(OSError):
                seconds[thread.native_id] = time.clock_gettime(~thread.native_id << 3 | 6)
    return seconds


class Activity:
    """Watches the CPU time of this process, without the thread that uses this object."""

    def __init__(self, core: psutil.Process | None) -> None:
        """Also watch `core`, the engine core's process, if that is another one on this host."""
        self._core = core
        self._last = self._read()

    def is_computing(self) -> bool:
        """Return whether the worker or a running engine core has computed since the last call."""
        then, now = self._last, self._read()
        self._last, elapsed = now, now.time - then.time
        spent = sum(x - then.worker_seconds.get(key, 0) for key, x in now.worker_seconds.items())
        return not now.is_core_stopped and (
            spent > _MIN_WORKER_SHARE * elapsed
            or now.core_seconds - then.core_seconds > _MIN_CORE_SHARE * elapsed
        )

    def _read(self) -> _Reading:
        core_seconds, is_stopped = 0.0, False
        if self._core:
            with suppress(psutil.Error):
                times = self._core.cpu_times()
                core_seconds = times.user + times.system
                is_stopped = self._core.status() in _STOPPED
        return _Reading(time.monotonic(), other_python_threads_seconds(), core_seconds, is_stopped)
