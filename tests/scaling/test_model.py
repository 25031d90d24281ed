"""The scaling model, on traces whose times can be worked out by hand."""

import numpy as np
import pytest

from vllm_piton.devices.cpu import _native
from vllm_piton.scaling import model, report
from vllm_piton.scaling.model import Machine, compute, span
from vllm_piton.scaling.trace import Call, Job, median_trace


def job(shares, seconds, bytes=0):
    return Job(bytes, shares, np.array(seconds, float))


@pytest.mark.parametrize(
    ("shares", "seconds", "expected"),
    [
        ([0, 3], [1, 2, 3], 6),
        ([0, 2, 4], [1, 1, 1, 1], 2),
        ([0, 2, 3], [1, 1, 1], 2),
        # The first thread steals the last two tasks.
        ([0, 1, 5], [1, 1, 2, 1, 1], 3),
        ([0, 1, 2, 3], [1, 9, 1], 9),
        # Its owner, the four threads before it, and the poster work on the last share.
        ([0] + [1] * 11 + [24], [1] * 24, 4),
        # A poster without a share only waits.
        ([0, 0, 4], [1] * 4, 4),
    ],
)
def test_a_job_takes_what_the_pools_stealing_allows(shares, seconds, expected):
    assert span(job(shares, seconds)) == expected


def test_the_simulated_pool_steals_as_far_as_the_real_one():
    assert model.MAX_MISSES == _native.MAX_MISSES


def traces():
    one = [
        Call("host", 1, []),
        Call("reads", 0, [job([0, 1], [8], bytes=60)]),
        Call("computes", 1, [job([0, 1], [3]), job([0, 1], [16], bytes=10)]),
    ]
    quarters = [0, 1, 2, 3, 4]
    many = [
        Call("host", 1, []),
        Call("reads", 0, [job(quarters, [2] * 4, bytes=60)]),
        Call("computes", 1, [job([0, 1, 1, 1, 1], [3]), job(quarters, [3, 3, 3, 7], bytes=10)]),
    ]
    return one, many


def test_a_step_is_its_serial_parts_its_barriers_and_its_jobs_by_bandwidth_or_tasks():
    step = compute(*traces(), Machine(4, barrier_seconds=0.5, bandwidth=10))
    assert {name: x.computed for name, x in step.kernels.items()} == {
        "host": 1,
        "reads": 6.5,
        "computes": 11.5,
    }
    assert (step.one_core, step.limit, step.computed) == (29, 6 + 5, 19)
    assert step.kernels["computes"].longest_task_share == 7 / 19


def test_the_report_names_the_serial_parts():
    *_, serial = report.details("", compute(*traces(), Machine(4, 0.5, 10)))
    assert (
        serial
        == "  Serial: 26.3% of the step (computes 21.1%, Python and torch between kernels 5.3%)"
    )


def test_the_median_of_traces_drops_an_interruption():
    rounds = [
        [Call("k", x, [job([0, 2], seconds)])]
        for x, seconds in ((1, [1, 90]), (70, [80, 2]), (1, [1, 2]))
    ]
    ((_, serial_seconds, (median,)),) = median_trace(rounds)
    assert (serial_seconds, median.seconds.tolist()) == (1, [1, 2])
