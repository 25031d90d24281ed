"""Measure how a step scales over this host's cores, beside what the scaling model computes.

It needs no baseline, and writes build/bench/report.md, which says what the host is but not whose.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks import core_tables, results
from benchmarks.engines import BUILD_DIR, MODELS, THREADS, download
from benchmarks.in_process import in_child, start_worker
from benchmarks.machine import Machine

REPORT = BUILD_DIR / "bench/report.md"
# The requests, the query length and the context of each step.
SHAPES = (1, 1, 512), (16, 1, 512), (1, 512, 512)


def thread_counts(most: int) -> list[int]:
    """Return the powers of two from 2 that are below `most`, and then `most`."""
    return [*(1 << i for i in range(1, most.bit_length()) if 1 << i < most), most]


def _time_steps(model: str, threads: int, rounds: int) -> dict:
    """Return each step's seconds by round: on one core, on `threads`, and computed for those."""
    from vllm_piton.plugin.tools.synthetic_steps import StepShape, StepTimer
    from vllm_piton.scaling import model as scaling

    _llm, worker = start_worker(model, threads, max_model_len=1024, kv_cache_memory_bytes=2 << 30)
    limits, figures = Machine(threads), {}

    def one_round(timer: StepTimer) -> tuple[float, ...]:
        # A shared machine's bandwidth moves from minute to minute.
        bandwidth = max(limits.read_rate() for _ in range(3))
        step = timer.computed(scaling.Machine.with_cores(threads, bandwidth), 1)
        return bandwidth, step.one_core, step.computed, timer.seconds()

    for shape in (StepShape(*x) for x in SHAPES):
        timer = StepTimer(worker, shape)
        timer.seconds()
        # A decode step is short, and so is noisier.
        samples = [one_round(timer) for _ in range(rounds * (1 if shape.query_len > 1 else 3))]
        names = "bandwidth", "one core", "computed", "measured"
        figures[shape.title] = dict(zip(names, zip(*samples, strict=True), strict=True))
        figures[shape.title]["tokens"] = shape.num_requests * shape.query_len
    return figures


def measure(rounds: int, model: str = MODELS["1.7B"]) -> dict:
    """Return the "model", and the "steps" for each number of threads."""
    folder = model if Path(model).exists() else download(model)
    steps = {}
    for threads in thread_counts(THREADS):
        print(f"Timing steps on {threads} threads ...", flush=True)
        steps[threads] = in_child(_time_steps, folder, threads, rounds)
    return {"model": Path(model).name, "steps": steps}


def write_report(tables: str) -> None:
    """Write `tables` to the report, after what `piton doctor` and `lscpu` say of the host."""
    commands = [Path(sys.executable).with_name("piton"), "doctor"], ["lscpu"]
    facts = "\n".join(subprocess.run(x, capture_output=True, text=True).stdout for x in commands)
    REPORT.write_text(f"# Piton's benchmark report\n\n{tables}\n\n## The host\n\n```\n{facts}```\n")
    print(f"The report is in {REPORT}.")


def main() -> None:
    """Measure the scaling curve, print it, and write the report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["1.7B"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    figures = measure(arguments.rounds, arguments.model)
    results.save("cores", figures, description := Machine(THREADS).describe())
    text = f"Measured on {description}.\n\n{core_tables.curve({'cores': figures})}"
    print(text)
    write_report(text)


if __name__ == "__main__":
    main()
