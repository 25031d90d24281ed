"""The memory, threads and file descriptors that a deployment holds when it is idle."""

import time
from typing import NamedTuple

from tests.support.server import wait_for

_GAUGES = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
MIN_MINUTES = 6
# Allocators keep some of what they once needed.
_MEMORY_SLACK = 1.01


class Level(NamedTuple):
    mebibytes: int
    threads: int
    descriptors: int


class Deployment(NamedTuple):
    name: str
    frontend: object
    engines: list

    def total(self, metric):
        return sum(each.metric(f"vllm:{metric}") for each in self.engines)

    def level(self):
        """Wait until every request has ended and every KV block is free, and measure."""
        wait_for(lambda: not any(map(self.total, _GAUGES)), 60)
        time.sleep(1)
        processes = self.frontend.processes()
        memory = (each.memory_info() for each in processes)
        return Level(
            sum(each.rss - each.shared for each in memory) >> 20,
            sum(each.num_threads() for each in processes),
            sum(each.num_fds() for each in processes),
        )


def assert_level(levels):
    """Fail on a leak: a resource that is above its warm-up peak in all of the last three levels.

    The first third of `levels` is the warm-up.
    """
    third = len(levels) // 3
    warm = Level(*map(max, zip(*levels[:third], strict=True)))
    last = Level(*map(min, zip(*levels[-3:], strict=True)))
    assert last.mebibytes <= _MEMORY_SLACK * warm.mebibytes, (warm, last)
    assert last.threads <= warm.threads and last.descriptors <= warm.descriptors, (warm, last)
