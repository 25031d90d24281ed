"""Runs Piton and its peers in turns, and rewrites the figures in docs/reference/performance.md."""

import argparse
import json
from importlib import import_module

from benchmarks import context, perplexity, report, serving, speculation, speed, split
from benchmarks.engines import BUILD_DIR, MODELS, PITON, THREADS, VLLM_CPU
from benchmarks.machine import Machine

PARTS = [part for _, parts in report.TABLES.values() for part in parts]
RESULTS = BUILD_DIR / "bench/results.json"


def measure(part: str, machine: Machine, rounds: int) -> dict:
    match part.split("-"):
        case ["quality"]:
            return perplexity.measure(MODELS["360M"])
        case ["latent"]:
            from benchmarks import mla

            return mla.measure(machine, rounds)
        case ["ranks" | "sparse" | "embedding" | "adapter" | "cells"]:
            # These import torch.
            return import_module(f"benchmarks.{part}").measure(rounds)
        case ["context"]:
            return context.measure(rounds)
        case ["split"]:
            return split.measure(rounds)
        case ["speculation"]:
            return speculation.measure(rounds)
        case ["options"]:
            return speed.option_costs(rounds)
        case ["growth"]:
            return speed.growth(rounds)
        case ["serving"]:
            return {name: serving.measure(name, MODELS["360M"]) for name in (PITON, VLLM_CPU)}
        case [weights, size]:
            return speed.quantized(weights, size, rounds)
        case _:
            return speed.against_peers(part, rounds, machine)


def saved() -> dict:
    """The last results of each part, and under "machines" where each was measured."""
    return {"machines": {}} | (json.loads(RESULTS.read_text()) if RESULTS.exists() else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="*", choices=PARTS, default=PARTS, help="keep the last results of the rest"
    )
    arguments = parser.parse_args()

    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    machine = Machine(THREADS)
    description = machine.describe()
    for part in arguments.only:
        print(f"Measuring {part} ...", flush=True)
        figures = measure(part, machine, arguments.rounds)
        results = saved() | {part: figures}
        results["machines"][part] = description
        RESULTS.write_text(json.dumps(results, indent=1))
    print(report.write(saved()))


if __name__ == "__main__":
    main()
