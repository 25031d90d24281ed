"""Runs checks on several ranks of this host, each in a process, and outlives any that fails."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from torch import distributed

from vllm_piton.devices.interface.device import Device, LocalPlacement
from vllm_piton.parallel.layout import ParallelLayout
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.selftest.compare import Bench, Outcome
from vllm_piton.selftest.target import Target
from vllm_piton.selftest.verdicts import Verdict, stack_on_stall, verdict_of

RankChecks = Mapping[str, Callable[[Bench, Ranks], Outcome]]
START = "starting the ranks"


class Timeouts(NamedTuple):
    """How many seconds the ranks get."""

    start: float = 300
    check: float = 120
    # After one rank has raised an error or died. The others probably wait for it in a collective.
    grace: float = 10


_TIMEOUTS = Timeouts()
# A rank prints its stack after this part of a timeout, so before it is killed.
_STALL_FRACTION = 0.9


def _serve(
    target: Target,
    placement: LocalPlacement,
    store: Path,
    checks: RankChecks,
    timeouts: Timeouts,
    pipe: Connection,
) -> None:
    """A rank's process: report the start, and then run each check whose name arrives."""
    # All ranks are on this host.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    device: Device
    ranks: Ranks

    def start() -> str:
        nonlocal device, ranks
        device, size = target.claim(placement), placement.num_workers
        distributed.init_process_group(
            "gloo", store.as_uri(), world_size=size, rank=placement.index
        )
        ranks = Ranks(ParallelLayout(tp_size=size), device)
        return f"{size} ranks, on {device.collectives.backend('tensor')[0]}"

    # The ranks print in turn, since stacks that are written at once would mix on stderr.
    fraction = _STALL_FRACTION * (1 - placement.index / (2 * placement.num_workers))
    with stack_on_stall(fraction * timeouts.start):
        pipe.send(verdict_of(start))
    with suppress(EOFError):
        while True:
            check, bench = checks[pipe.recv()], Bench(device, device.dtypes[0])
            with stack_on_stall(fraction * timeouts.check):
                pipe.send(verdict_of(partial(check, bench, ranks), bench.calls))


def _has_raised(verdict: Verdict) -> bool:
    return verdict.result == "FAILED" and verdict.error is None


def _collect(
    workers: Mapping[Connection, BaseProcess], seconds: float, grace: float
) -> tuple[list[Verdict], bool]:
    """Return each rank's verdict on one check, and whether the ranks can go on to another."""
    started, verdicts, is_lost = time.monotonic(), dict[Any, Verdict](), False
    deadline = started + seconds
    while waiting := [pipe for pipe in workers if pipe not in verdicts]:
        if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            break
        for pipe in (pipe for pipe in waiting if pipe in ready):
            try:
                verdicts[pipe] = pipe.recv()
            except (EOFError, OSError):
                workers[pipe].join(grace)
                summary = f"died with exit code {workers[pipe].exitcode}"
                verdicts[pipe], is_lost = Verdict("FAILED", summary), True
            if _has_raised(verdicts[pipe]):
                deadline = min(deadline, time.monotonic() + grace)
    silent = Verdict("FAILED", f"gave no answer in {time.monotonic() - started:.0f} s")
    # If only some ranks have raised, their next collectives would not match the others'.
    in_step = not (waiting or is_lost) and len(set(map(_has_raised, verdicts.values()))) == 1
    return [verdicts.get(pipe, silent) for pipe in workers], in_step


def _merged(verdicts: Sequence[Verdict]) -> Verdict:
    """Return the verdict of the rank with the largest error, or else all distinct failures."""
    ranks_by_text: dict[tuple[str, ...], list[str]] = {}
    for rank, verdict in enumerate(verdicts):
        if verdict.result == "FAILED":
            ranks_by_text.setdefault((verdict.summary, *verdict.details), []).append(str(rank))
    if not ranks_by_text:
        return max(verdicts, key=lambda verdict: verdict.error or 0)
    lines, shown = [], set()
    for (summary, *details), ranks in ranks_by_text.items():
        lines.append(f"rank {', '.join(ranks)}: {summary.rstrip()}")
        if tuple(details) not in shown:
            lines += (f"  {line}" for line in details)
        shown.add(tuple(details))
    num_failed = sum(map(len, ranks_by_text.values()))
    return Verdict("FAILED", f"on {num_failed} of {len(verdicts)} ranks", lines)


def _stop(workers: Mapping[Connection, BaseProcess], seconds: float) -> None:
    for pipe in workers:
        pipe.close()
    deadline = time.monotonic() + seconds
    for process in workers.values():
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
    for process in workers.values():
        process.join(seconds)


def run_on_ranks(
    target: Target, num_ranks: int, checks: RankChecks, timeouts: Timeouts = _TIMEOUTS
) -> Iterator[tuple[str, Verdict]]:
    """Start the ranks, and yield the verdicts on that and on each check. `checks` is pickled.

    The checks go on after a wrong result, but not after a rank has hung, died or raised alone.
    """
    context, workers = multiprocessing.get_context("spawn"), dict[Any, BaseProcess]()
    with ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        stack.callback(_stop, workers, timeouts.grace)
        for rank in range(num_ranks):
            ours, theirs = context.Pipe()
            placement = LocalPlacement(rank, num_ranks, rank)
            args = target, placement, store, dict(checks), timeouts, theirs
            (process := context.Process(target=_serve, args=args, daemon=True)).start()
            workers[ours] = process
            theirs.close()
        verdicts, in_step = _collect(workers, timeouts.start, timeouts.grace)
        yield START, (started := _merged(verdicts))
        in_step = in_step and started.result == "ok"
        for name in checks:
            if not in_step:
                yield (
                    "the other collectives",
                    Verdict("FAILED", "not run, since the ranks are lost"),
                )
                return
            for pipe in workers:
                # `_collect` reports a rank that has died.
                with suppress(OSError):
                    pipe.send(name)
            verdicts, in_step = _collect(workers, timeouts.check, timeouts.grace)
            yield name, _merged(verdicts)
