"""Tracks how far the NPU has come on the main stream, so that the host waits for it only once."""

import threading

import torch_npu


class Fence:
    """A point on the main stream. It is reached when all that was launched before it has run."""

    def __init__(self, timeline: "Timeline", number: int) -> None:
        self._timeline, self._number = timeline, number
        self._event, self._lock = torch_npu.npu.Event(), threading.Lock()
        self._event.record()

    def wait(self) -> None:
        """Block until the fence is reached. This costs no sync if any thread knows that already."""
        with self._lock:
            if self._timeline.num_reached < self._number:
                self._event.synchronize()
                self._timeline.num_reached = max(self._timeline.num_reached, self._number)


class Timeline:
    """The fences of one NPU, numbered from 1. Only the thread that runs the steps adds any."""

    def __init__(self) -> None:
        self.num_fences = self.num_reached = 0
        self._last: Fence | None = None

    def add_fence(self) -> Fence:
        """Return a new fence behind all that has been launched."""
        self.num_fences += 1
        self._last = Fence(self, self.num_fences)
        return self._last

    def fence_after(self, num_fences: int) -> Fence | None:
        """Return a fence behind what was launched when there were `num_fences`.

        Returns None if that work is known to have run. An existing fence is preferred, since the
        host will wait for that one anyway.
        """
        if self.num_reached > num_fences:
            return None
        return self._last if self.num_fences > num_fences else self.add_fence()
