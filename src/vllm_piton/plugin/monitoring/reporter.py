"""The worker's thread that sends a `Report` to the API servers every second, even during a step.

vLLM's own calls reach a worker only between steps, and a step on a CPU can take minutes.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec
import psutil
import zmq
from torch import Tensor

from vllm_piton.plugin.monitoring.activity import Activity
from vllm_piton.plugin.monitoring.report import REPORT_SECONDS, Report
from vllm_piton.plugin.monitoring.resident import process_bytes, resident_bytes
from vllm_piton.plugin.monitoring.step_clock import StepClock

# Counting a large KV cache's pages takes milliseconds.
_MEMORY_SECONDS = 10


class RankFacts(NamedTuple):
    """What a rank reports on. `device`, `budget` and `drafts` are as in `Report`."""

    rank: int
    device: dict[str, str]
    budget: dict[str, int]
    kv_cache: Sequence[Tensor]
    clock: StepClock
    drafts: dict[str, dict[str, int]]
    is_child_of_engine: bool
    # Takes whether this rank computes, and returns whether any rank of the model does.
    share_activity: Callable[[bool], bool]


class Reporter:
    """Sends one rank's reports to each API server that has subscribed."""

    def __init__(self, facts: RankFacts) -> None:
        self._facts = facts
        # By address: the API server's token, and its number for this rank's engine.
        self._subscribers: dict[str, tuple[str, int]] = {}
        self._is_stopped, self._wake = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="piton-reporter", daemon=True)
        self._thread.start()

    def subscribe(self, address: str, token: str, engine: int) -> None:
        """Send reports to a ZeroMQ address too, beginning at once."""
        self._subscribers = self._subscribers | {address: (token, engine)}
        self._wake.set()

    def stop(self) -> None:
        """End the thread, and wait for it."""
        self._is_stopped = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        facts, measure_at = self._facts, 0.0
        activity = Activity(psutil.Process().parent() if facts.is_child_of_engine else None)
        sockets: dict[str, zmq.Socket] = {}
        with zmq.Context() as context, ExitStack() as closing:
            while not self._is_stopped:
                if time.monotonic() >= measure_at:
                    kv_cache = sum(map(resident_bytes, facts.kv_cache))
                    resident = {"kv_cache": kv_cache, **process_bytes()}
                    measure_at = time.monotonic() + _MEMORY_SECONDS
                is_computing = facts.share_activity(activity.is_computing())
                totals = facts.device, facts.budget, resident
                steps = facts.clock.counts, facts.clock.seconds, facts.drafts
                for address, (token, engine) in self._subscribers.items():
                    if address not in sockets:
                        sockets[address] = closing.enter_context(_connected(context, address))
                    report = Report(token, engine, facts.rank, is_computing, *totals, *steps)
                    # The next report has all that a dropped one had.
                    with suppress(zmq.Again):
                        sockets[address].send(msgspec.msgpack.encode(report), zmq.NOBLOCK)
                if self._wake.wait(REPORT_SECONDS):
                    self._wake.clear()


def _connected(context: zmq.Context, address: str) -> zmq.Socket:
    socket = context.socket(zmq.PUSH)
    socket.linger, socket.sndhwm, socket.ipv6 = 0, 4, address.startswith("tcp://[")
    socket.connect(address)
    return socket
