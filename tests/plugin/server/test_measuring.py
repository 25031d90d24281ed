"""What a worker measures about itself."""

import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch

from vllm_piton.plugin.monitoring import activity, step_clock
from vllm_piton.plugin.monitoring.resident import resident_bytes


def test_only_the_pages_that_were_written_are_resident():
    mapping = mmap.mmap(-1, 100 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_NOHUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    assert resident_bytes(memory) == 0
    memory[: 7 * mmap.PAGESIZE : mmap.PAGESIZE] = 1
    assert resident_bytes(memory) == resident_bytes(memory[1:]) == 7 * mmap.PAGESIZE
    assert resident_bytes(memory[:10]) == 10
    assert resident_bytes(memory[:0]) == 0


@pytest.mark.parametrize(
    ("worker_seconds", "core_seconds", "core_status", "expected"),
    [
        (0.01, 0.05, psutil.STATUS_SLEEPING, False),
        (0.1, 0, psutil.STATUS_SLEEPING, True),
        (0, 0.9, psutil.STATUS_RUNNING, True),
        (0.9, 0, psutil.STATUS_STOPPED, False),
    ],
    ids=["both wait", "the worker computes", "the core computes", "the core is stopped"],
)
def test_what_counts_as_computing(monkeypatch, worker_seconds, core_seconds, core_status, expected):
    clocks, core = mock.Mock(), mock.Mock()
    monkeypatch.setattr(activity, "time", clocks)
    clocks.monotonic.side_effect = [0, 1]
    # One thread has ended meanwhile, and one has begun.
    readings = [{1: 5, 2: 9}, {1: 5 + worker_seconds / 2, 3: worker_seconds / 2}]
    monkeypatch.setattr(activity, "other_python_threads_seconds", iter(readings).__next__)
    core.cpu_times.side_effect = [mock.Mock(user=x, system=0) for x in (0, core_seconds)]
    core.status.return_value = core_status
    assert activity.Activity(core).is_computing() == expected


def test_a_threads_time_is_seen_from_another_thread():
    with ThreadPoolExecutor(1) as pool:
        before = time.thread_time()
        seen = pool.submit(activity.other_python_threads_seconds).result()
        assert before <= seen[threading.get_native_id()] <= time.thread_time()
        assert pool.submit(threading.get_native_id).result() not in seen


def test_the_clock_gives_each_interval_to_one_phase_of_one_kind(monkeypatch):
    monkeypatch.setattr(step_clock, "perf_counter", iter([0, 1, 3, 10, 14, 20, 28]).__next__)
    clock = step_clock.StepClock(max_decode_len=4)
    clock.start(4)
    clock.lap("prepare")
    clock.lap("forward")
    clock.count(True)
    clock.resume()
    clock.lap("forward")
    clock.start(5)
    clock.lap("forward")
    clock.count(False)
    spent = {(kind, x): n for kind, each in clock.seconds.items() for x, n in each.items() if n}
    assert spent == {("decode", "prepare"): 1, ("decode", "forward"): 6, ("prefill", "forward"): 8}
    assert clock.counts == {
        "decode": {"replayed": 1, "eager": 0},
        "prefill": {"replayed": 0, "eager": 1},
    }
