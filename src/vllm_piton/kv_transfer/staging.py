"""Bounds the pinned memory that a consumer rank's received KV chunks hold."""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from vllm_piton.devices.interface.kv_transfer import PendingWrite, no_wait

_POLL_SECONDS = 0.2


class StagingLimit:
    """Counts KV chunks from their staging until the device has copied them, or they are dropped."""

    def __init__(self, max_chunks: int) -> None:
        # For each place that is given back, the copy that may still be using it.
        self._free: SimpleQueue[PendingWrite] = SimpleQueue()
        for _ in range(max_chunks):
            self.release()

    def acquire(self, on_wait: Callable[[], None]) -> None:
        """Wait for a place, on a transport thread. `on_wait` is called meanwhile, and may raise."""
        while True:
            on_wait()
            with suppress(Empty):
                return self._free.get(timeout=_POLL_SECONDS)()

    def release(self, pending: PendingWrite = no_wait) -> None:
        """Give a place back, without waiting. Whoever takes it next waits for `pending`."""
        self._free.put(pending)
