"""The self-test's ranks on the CPU: their collectives pass, and a faulty rank ends in a report."""

import multiprocessing
import os

import pytest

from tests.selftest import faults
from vllm_piton.selftest import collectives
from vllm_piton.selftest.ranks import START, Timeouts, run_on_ranks
from vllm_piton.selftest.suite import RANK_CHECKS
from vllm_piton.selftest.target import Target

CPU = Target("cpu", {"cpu_threads": 1}, frozenset(os.sched_getaffinity(0)))


def verdicts_of(checks, num_ranks=2, target=CPU, **timeouts):
    others = set(multiprocessing.active_children())
    verdicts = dict(run_on_ranks(target, num_ranks, checks, Timeouts(**timeouts)))
    assert set(multiprocessing.active_children()) <= others
    return verdicts


@pytest.mark.parametrize("num_ranks", [2, pytest.param(3, marks=pytest.mark.full)])
def test_the_collectives_pass_even_after_failed_checks(num_ranks):
    failing = {"wrong": faults.is_wrong, "raises": faults.raises_everywhere}
    verdicts = verdicts_of(failing | RANK_CHECKS, num_ranks)
    wrong, raised = (verdicts.pop(name).text(name) for name in failing)
    assert f"on {num_ranks - 1} of {num_ranks} ranks\n    rank 1: 1.0e+00 / 0.0e+00" in wrong
    assert "rank 0, 1" in raised and "the operator is missing" in raised
    expected = {
        name: "none" if name.endswith(("uneven", "fused")) else "ok"
        for name in (START, *RANK_CHECKS)
    }
    assert {name: verdict.result for name, verdict in verdicts.items()} == expected


@pytest.mark.parametrize(
    ("fault", "seconds", "message"),
    [
        (faults.hangs, 2, "rank 0, 1: gave no answer"),
        (faults.dies, 3600, "rank 1: died with exit code 7"),
        pytest.param(faults.raises_alone, 3600, "the link is down", marks=pytest.mark.full),
    ],
)
def test_a_lost_rank_ends_the_checks(capfd, fault, seconds, message):
    checks = {"fault": fault, "next": collectives.all_reduce}
    _, verdict, rest = verdicts_of(checks, check=seconds, grace=1).values()
    assert verdict.result == "FAILED" and message in verdict.text("")
    assert rest.result == "FAILED" and "not run" in rest.summary
    if fault is faults.hangs:
        assert " in hangs" in capfd.readouterr().err


@pytest.mark.full
def test_ranks_that_cannot_start_say_why():
    started, rest = verdicts_of(RANK_CHECKS, target=CPU.with_settings(threads=1)).values()
    assert "Did you mean 'cpu_threads'" in started.text("") and "not run" in rest.summary
