"""Threads for calls to a store, which may hang without keeping the process from ending.

Python waits at exit for the threads of a `ThreadPoolExecutor`.
"""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

Result = TypeVar("Result")


class DaemonPool:
    """Starts calls in the order of their submission, on `num_threads` daemon threads."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._is_closed = False
        for _ in range(num_threads):
            Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Queue a call, which can be cancelled until it starts."""
        self._calls.put((future := Future[Result](), call))
        return future

    def close(self) -> None:
        """Cancel the queued calls, without waiting for those that run."""
        self._is_closed = True
        self._calls.put(None)

    def _serve(self) -> None:
        while self._run_next():
            pass
        self._calls.put(None)

    def _run_next(self) -> bool:
        if not (item := self._calls.get()):
            return False
        future, call = item
        if self._is_closed:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
        return True
