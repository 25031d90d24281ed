"""Run the benchmarks, and rewrite the figures in docs/reference/performance.md."""

import argparse
from importlib import import_module

from benchmarks import (
    context_parallel,
    cores,
    disaggregation,
    perplexity,
    race,
    report,
    serving,
    speculation,
    speed,
    startup,
)
from benchmarks.engines import MODELS, PITON, THREADS, VLLM_CPU, ZENTORCH
from benchmarks.machine import Machine
from benchmarks.results import RESULTS, save, saved_results

BENCHMARKS = list(dict.fromkeys(name for _, names in report.TABLES.values() for name in names))
# These modules import torch, so each is imported only when its benchmark runs.
_LAZY_MODULES = {
    "ranks": "tensor_parallel",
    "sparse": "dsa",
    "embedding": "embedding",
    "adapter": "lora",
    "startup": "startup",
    "formats": "formats",
    "cells": "mindspore_cells",
    "many": "many_cores",
    "loading": "loading",
    "self": "self_drafting",
    "streams": "streams",
    "store": "kv_store",
}


def measure(benchmark: str, machine: Machine, rounds: int) -> dict:
    """Run one of `BENCHMARKS`, and return its figures."""
    match benchmark:
        case "quality":
            return perplexity.measure(MODELS["360M"])
        case "latent":
            from benchmarks import mla

            return mla.measure(machine, rounds)
        case _ if benchmark in _LAZY_MODULES:
            return import_module(f"benchmarks.{_LAZY_MODULES[benchmark]}").measure(rounds)
        case "copy":
            return startup.measure_drafting(rounds)
        case "cores":
            return cores.measure(rounds)
        case "context":
            return context_parallel.measure(rounds)
        case "split":
            return disaggregation.measure(rounds)
        case "speculation":
            return speculation.measure(rounds)
        case "options":
            return speed.option_costs(rounds)
        case "growth":
            return speed.scaling(rounds)
        case "serving":
            servers = PITON, VLLM_CPU, ZENTORCH
            return {name: serving.measure(name, MODELS["360M"]) for name in servers}
        case _:
            return race.measure(benchmark, rounds)


def main() -> None:
    """Run the chosen benchmarks, save each result as it arrives, and rewrite the page."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only",
        nargs="*",
        choices=BENCHMARKS,
        # `make bench` has run that one already.
        default=[x for x in BENCHMARKS if x != "cores"],
        help="run only these, and keep the last results of the others",
    )
    arguments = parser.parse_args()

    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    machine = Machine(THREADS)
    description = machine.describe()
    for benchmark in arguments.only:
        print(f"Measuring {benchmark} ...", flush=True)
        save(benchmark, measure(benchmark, machine, arguments.rounds), description)
    text = report.write(saved_results())
    print(text)
    cores.write_report(text)


if __name__ == "__main__":
    main()
