"""Runs Piton and its peers in turns, and rewrites the figures in docs/performance.md."""

import argparse
import json
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from benchmarks import report, serving
from benchmarks.engines import (
    FOLDER,
    LLAMA_CPP,
    PITON,
    THREADS,
    VLLM_CPU,
    LlamaCpp,
    Work,
    vllm_engine,
)
from benchmarks.machine import Machine, processor

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
WORK = {"decode": Work(1, 0, 64), "prefill": Work(1, 512, 0), "batch": Work(16, 128, 64)}
LONG = Work(1, 7000, 64)
SAMPLING = {
    "temperature": 0.8,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.2,
}
RESULTS = FOLDER / "bench/results.json"


def samples() -> dict[str, dict[str, list[float]]]:
    return defaultdict(lambda: defaultdict(list))


def against_peers(size: str, rounds: int, machine: Machine) -> dict:
    """Every engine stays loaded, and idle outside its turn."""
    rates, model = samples(), MODELS[size]
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(vllm_engine(name, model)) for name in (PITON, VLLM_CPU)
        }
        for engine in engines.values():
            engine.rate(Work(2, 128, 4))
            engine.rate(Work(1, 64, 4))
        rates["capture"][PITON].append(engines[PITON].capture_seconds())
        engines[LLAMA_CPP] = LlamaCpp(model)

        for _ in range(rounds):
            for kind, work in WORK.items():
                rates["limits"]["multiply"].append(machine.multiply_rate())
                rates["limits"]["read"].append(machine.read_rate())
                for name, engine in engines.items():
                    rates[kind][name].append(engine.rate(work))
            for name, engine in engines.items() if size == "360M" else ():
                for kind, rate in zip(
                    ("long prefill", "long decode"), engine.long_rates(LONG), strict=True
                ):
                    rates[kind][name].append(rate)
    return rates


def option_costs(rounds: int) -> dict:
    """On the smallest model, where they weigh the most."""
    rates, model = samples(), MODELS["135M"]
    with (
        vllm_engine(PITON, model) as plain,
        vllm_engine(PITON, model, VLLM_BATCH_INVARIANT="1") as invariant,
    ):
        for kind, work in WORK.items():
            for _ in range(3 * rounds):
                rates[kind]["sampled"].append(plain.rate(replace(work, sampling=SAMPLING)))
                rates[kind]["greedy"].append(plain.rate(work))
                rates[kind]["invariant"].append(invariant.rate(work))
    return rates


def growth(rounds: int) -> dict:
    rates = samples()
    with vllm_engine(PITON, MODELS["360M"]) as engine:
        for _ in range(rounds):
            for prompt in (512, 2048, 7000):
                rates["context"][prompt].append(engine.rate(Work(1, prompt, 0)))
            for requests in (1, 4, 16, 64):
                rates["batch"][requests].append(engine.rate(Work(requests, 0, 32)))
    return rates


def main() -> None:
    parts = [*MODELS, "options", "growth", "serving"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="*", choices=parts, default=parts, help="keep the last results of the rest"
    )
    arguments = parser.parse_args()

    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results["machine"] = f"{processor()}, {THREADS} cores"
    machine = Machine(THREADS)
    for part in arguments.only:
        print(f"Measuring {part} ...", flush=True)
        if part in MODELS:
            results[part] = against_peers(part, arguments.rounds, machine)
        elif part == "serving":
            results[part] = {
                name: serving.measure(name, MODELS["360M"]) for name in (PITON, VLLM_CPU)
            }
        else:
            results[part] = {"options": option_costs, "growth": growth}[part](arguments.rounds)
        RESULTS.write_text(json.dumps(results, indent=1))
    if results.keys() >= set(parts):
        print(report.write(json.loads(RESULTS.read_text()), MODELS))


if __name__ == "__main__":
    main()
