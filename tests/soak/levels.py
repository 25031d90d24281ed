"""What a deployment holds when it is at rest."""

import time
from typing import NamedTuple

from tests.support.server import wait_for

_GAUGES = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
LEAST_MINUTES = 6
# Allocators keep some of what they once needed.
_MEMORY_SLACK = 1.01


class Level(NamedTuple):
    mebibytes: int
    threads: int
    descriptors: int


class Deployment(NamedTuple):
    name: str
    front: object
    engines: list

    def total(self, metric):
        return sum(each.metric(f"vllm:{metric}") for each in self.engines)

    def level(self):
        """Every block must come free."""
        wait_for(lambda: not any(map(self.total, _GAUGES)), 60)
        time.sleep(1)
        processes = self.front.processes()
        memory = (each.memory_info() for each in processes)
        return Level(
            sum(each.rss - each.shared for each in memory) >> 20,
            sum(each.num_threads() for each in processes),
            sum(each.num_fds() for each in processes),
        )


def assert_level(levels):
    """The first third is the warm-up. What leaks is above its most at each of the last rests."""
    third = len(levels) // 3
    warm = Level(*map(max, zip(*levels[:third], strict=True)))
    last = Level(*map(min, zip(*levels[-3:], strict=True)))
    assert last.mebibytes <= _MEMORY_SLACK * warm.mebibytes, (warm, last)
    assert last.threads <= warm.threads and last.descriptors <= warm.descriptors, (warm, last)
