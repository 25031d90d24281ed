"""Lets what torch computes use all cores, in turns with Piton's kernels.

torch otherwise has one thread, since OpenMP's would spin on the cores that the kernels need. While
it has more, the kernels run on OpenMP's threads too.

The work runs on a thread of its own. vLLM forks the engine, and GNU OpenMP hangs after a fork on
any thread that had used it before.
"""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from typing import TypeVar

import torch

from vllm_piton.devices.cpu import _native

Result = TypeVar("Result")


def _openmp_parallel() -> int:
    """Return the address of GOMP_parallel, which LLVM's and Intel's OpenMP have too, or 0."""
    # A library's handle finds the symbols of all that it links.
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


class TorchThreads:
    """Runs functions with `num_threads` for torch, which the kernels of `runtime` share."""

    def __init__(self, runtime: _native.Runtime, num_threads: int) -> None:
        self._runtime, self._num_threads = runtime, num_threads
        self._team, self._is_running = _openmp_parallel(), threading.Lock()

    def run(self, work: Callable[[], Result]) -> Result:
        """Return `work()`, which sees this thread's context variables and autograd modes."""
        # The profiler records only the thread that started it.
        if self._num_threads == 1 or torch.autograd.profiler._is_profiler_enabled:
            return work()
        if not self._is_running.acquire(blocking=False):
            return work()
        is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def in_same_modes() -> Result:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
                return work()

        try:
            self._runtime.set_team(self._team)
            return self._thread.submit(copy_context().run, in_same_modes).result()
        finally:
            self._runtime.set_team(0)
            self._is_running.release()

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        thread, before = ThreadPoolExecutor(1, "piton-torch"), torch.get_num_threads()
        # A thread takes the count that was set last when it first uses torch, and then keeps it.
        thread.submit(torch.get_num_threads)
        thread.submit(torch.set_num_threads, self._num_threads).result()
        torch.set_num_threads(before)
        return thread
