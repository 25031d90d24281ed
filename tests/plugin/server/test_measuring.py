"""What a worker measures about itself."""

import mmap

import torch

from vllm_piton.plugin.monitoring import step_clock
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
