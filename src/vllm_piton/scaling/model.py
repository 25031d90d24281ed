"""The scaling model: a step's time on N cores, from traces that were taken on one.

A job takes as long as the pool's threads need for its tasks, or as its bytes need to come from
memory, and then a barrier. All else is serial. The model takes activations to be in the CPU's
caches, each core to be as fast as the traced one, and each thread's weights to be on its own node.
"""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from vllm_piton.scaling.trace import HOST, Job, Trace

# A thread stops stealing after so many empty shares in a row. See csrc/runtime/thread_pool.h.
MAX_MISSES = 4
# Handing a job out and collecting it costs a few cache misses between cores for each doubling.
_BARRIER_SECONDS_PER_DOUBLING = 0.5e-6
# What twelve channels of DDR5 give each of 96 cores, and what two channels give a desktop.
_BANDWIDTH_PER_CORE, _MIN_BANDWIDTH = 4e9, 50e9


class Machine(NamedTuple):
    """The machine that a step's time is computed for. `bandwidth` is in bytes per second."""

    num_cores: int
    barrier_seconds: float
    bandwidth: float

    @classmethod
    def with_cores(cls, num_cores: int, bandwidth: float | None = None) -> "Machine":
        """Return a machine with the barrier, and by default the bandwidth, of so many cores."""
        barrier_seconds = _BARRIER_SECONDS_PER_DOUBLING * math.log2(num_cores)
        typical = max(_MIN_BANDWIDTH, _BANDWIDTH_PER_CORE * num_cores)
        return cls(num_cores, barrier_seconds, bandwidth or typical)


@dataclass
class KernelTimes:
    """The seconds that all of a step's calls of one kernel take."""

    # Measured, with the work divided for one thread.
    one_core: float = 0
    # The time that the bandwidth or the arithmetic would allow.
    limit: float = 0
    # These three make up the computed time.
    parallel: float = 0
    serial: float = 0
    barriers: float = 0
    num_jobs: int = 0
    # The sums of all tasks, and of each call's longest task.
    work: float = 0
    longest_tasks: float = 0

    @property
    def computed(self) -> float:
        """The time on the modelled machine."""
        return self.parallel + self.serial + self.barriers

    @property
    def longest_task_share(self) -> float:
        """The share of a call's work that its longest task has."""
        return self.longest_tasks / self.work if self.work else 0


class StepTimes(NamedTuple):
    """A step's times by kernel, and their totals."""

    kernels: dict[str, KernelTimes]
    one_core: float
    limit: float
    computed: float


def span(job: Job) -> float:
    """Return how long the pool takes for a job's tasks, by simulating its work stealing."""
    begins, ends, seconds = list(job.shares[:-1]), list(job.shares[1:]), job.seconds.tolist()
    # Each thread that is still working: when it is next free, and the share that it takes from.
    # The poster is spared if its share is empty.
    threads, now = [(0.0, thread, thread) for thread in range(not ends[0], len(begins))], 0.0
    while threads:
        now, thread, share = heapq.heappop(threads)
        reach = MAX_MISSES if thread else len(begins)
        shares = ((share + distance) % len(begins) for distance in range(reach + 1))
        if (found := next((x for x in shares if begins[x] < ends[x]), None)) is None:
            continue
        if found == thread:
            task, begins[found] = begins[found], begins[found] + 1
        else:
            task = ends[found] = ends[found] - 1
        heapq.heappush(threads, (now + seconds[task], thread, found))
    return now


def compute(for_one: Trace, for_many: Trace, machine: Machine) -> StepTimes:
    """Compute a step's times from its traces, divided for one thread and for the machine's."""
    kernels: dict[str, KernelTimes] = defaultdict(KernelTimes)
    for (kernel, serial_seconds, jobs), divided in zip(for_one, for_many, strict=True):
        seconds = serial_seconds + sum(job.seconds.sum() for job in jobs)
        kernels[kernel].one_core += seconds
        if kernel != HOST:
            # Either way of dividing a prefill may read some weights again.
            size = min(sum(job.bytes for job in x) for x in (jobs, divided.jobs))
            reading = size / machine.bandwidth
            kernels[kernel].limit += max(seconds / machine.num_cores, reading)
    for kernel, serial_seconds, jobs in for_many:
        times = kernels[kernel]
        times.serial += serial_seconds
        times.work += sum(job.seconds.sum() for job in jobs)
        times.longest_tasks += max((job.seconds.max(initial=0) for job in jobs), default=0)
        for job in jobs:
            if len(job.seconds) <= 1:
                times.serial += job.seconds.sum()
                continue
            times.num_jobs += 1
            times.parallel += max(span(job), job.bytes / machine.bandwidth)
            times.barriers += machine.barrier_seconds
    totals = (sum(getattr(x, name) for x in kernels.values()) for name in StepTimes._fields[1:])
    return StepTimes(dict(kernels), *map(float, totals))
