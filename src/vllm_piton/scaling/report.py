"""Formats the scaling model's results for `piton explain --cores`."""

from collections.abc import Iterator

from vllm_piton.scaling.model import Machine, StepTimes
from vllm_piton.scaling.trace import HOST

# Serial time below this share of a step is not named.
_MIN_SERIAL_SHARE = 0.005


def preamble(machine: Machine) -> str:
    """Return the sentences that say what the figures are, and what they assume."""
    return (
        f"Computed for {machine.num_cores} cores, not measured. Each task was timed on one core of "
        f"this host.\nA barrier is taken to cost {machine.barrier_seconds * 1e6:.1f} us, and "
        f"memory to give {machine.bandwidth / 1e9:.0f} GB/s. Times are in ms."
    )


def details(title: str, step: StepTimes) -> Iterator[str]:
    """Yield a step's summary, a table of its kernels, and its serial parts."""
    yield (
        f"{title}: {step.computed * 1e3:.3f} ms, {step.one_core / step.computed:.1f} times as fast "
        f"as one core, at {step.limit / step.computed:.0%} of the limit"
    )
    titles = "jobs", "one core", "computed", "limit", "serial", "barriers", "top task"
    yield _line("kernel", *titles)
    kernels = sorted(step.kernels.items(), key=lambda item: -item[1].computed)
    for name, x in kernels:
        times = (f"{s * 1e3:.3f}" for s in (x.one_core, x.computed, x.limit, x.serial, x.barriers))
        yield _line(name, str(x.num_jobs), *times, f"{x.longest_task_share:.1%}" if x.work else "")
    shares = sorted(((x.serial / step.computed, name) for name, x in kernels), reverse=True)
    parts = [
        f"{'Python and torch between kernels' if name == HOST else name} {share:.1%}"
        for share, name in shares
        if share >= _MIN_SERIAL_SHARE
    ]
    total = sum(share for share, _ in shares)
    yield f"  Serial: {total:.1%} of the step" + f" ({', '.join(parts)})" * bool(parts)


def _line(name: str, *cells: str) -> str:
    return (f"  {name:<26}" + "".join(f"{cell:>10}" for cell in cells)).rstrip()
