"""The trace of a step: its kernel calls, their parallel jobs, and the time of each task."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The name of the call that has all the time between kernels: Python and torch.
HOST = "host"


class Job(NamedTuple):
    """Tasks that may run at the same time, and must all end before the next job starts."""

    # What it reads of the weights, the KV cache and SSM states.
    bytes: int
    # The first task of each thread's share, and then the number of tasks.
    shares: Sequence[int]
    seconds: np.ndarray


class Call(NamedTuple):
    """One call of a kernel. `serial_seconds` is its time outside of its jobs."""

    kernel: str
    serial_seconds: float
    jobs: Sequence[Job]


Trace = Sequence[Call]


def median_trace(traces: Sequence[Trace]) -> Trace:
    """Return the median times of several traces of one step, which drops a task's interruptions."""

    def median_job(jobs: Sequence[Job]) -> Job:
        return jobs[0]._replace(seconds=np.median([job.seconds for job in jobs], axis=0))

    return [
        Call(
            calls[0].kernel,
            float(np.median([call.serial_seconds for call in calls])),
            list(map(median_job, zip(*(call.jobs for call in calls), strict=True))),
        )
        for calls in zip(*traces, strict=True)
    ]
