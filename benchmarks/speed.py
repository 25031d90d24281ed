"""Tokens a second. Engines take turns: each stays loaded, and is idle outside its turn."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.engines import (
    GGUF_TYPES,
    LLAMA_CPP,
    MODELS,
    PITON,
    VLLM_CPU,
    VllmEngine,
    Workload,
    vllm_engine,
)
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.machine import Machine

WORKLOADS = {
    "decode": Workload(1, 0, 64),
    "prefill": Workload(1, 512, 0),
    "batch": Workload(16, 128, 64),
}
LONG_CONTEXT = Workload(1, 7000, 64)
SAMPLING = {
    "temperature": 0.8,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.2,
}


def new_samples() -> dict[str, dict[str, list[float]]]:
    return defaultdict(lambda: defaultdict(list))


def warm_up(engine: VllmEngine) -> None:
    engine.rate(Workload(2, 128, 4))
    engine.rate(Workload(1, 64, 4))


def against_peers(size: str, rounds: int, machine: Machine) -> dict:
    rates, model = new_samples(), MODELS[size]
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(vllm_engine(name, model)) for name in (PITON, VLLM_CPU)
        }
        for engine in engines.values():
            warm_up(engine)
        rates["capture"][PITON].append(engines[PITON].capture_seconds())
        engines[LLAMA_CPP] = LlamaCpp(model)

        for _ in range(rounds):
            for kind, work in WORKLOADS.items():
                rates["limits"]["multiply"].append(machine.multiply_rate())
                rates["limits"]["read"].append(machine.read_rate())
                for name, engine in engines.items():
                    rates[kind][name].append(engine.rate(work))
            for name, engine in engines.items() if size == "360M" else ():
                for kind, rate in zip(
                    ("long prefill", "long decode"), engine.long_rates(LONG_CONTEXT), strict=True
                ):
                    rates[kind][name].append(rate)
    return rates


def quantized(weights: str, size: str, rounds: int) -> dict:
    """Piton with these weights, llama.cpp with its counterpart, and Piton in bfloat16."""
    rates, model = new_samples(), MODELS[size]
    peer = LlamaCpp(model, GGUF_TYPES[weights])
    with vllm_engine(PITON, model, weights) as own, vllm_engine(PITON, model) as plain:
        warm_up(own)
        warm_up(plain)
        for _ in range(rounds):
            for kind in ("decode", "prefill"):
                # Piton runs next to each engine that it is compared with.
                for name, engine in {LLAMA_CPP: peer, PITON: own, "bf16": plain}.items():
                    rates[kind][name].append(engine.rate(WORKLOADS[kind]))
    return rates


def option_costs(rounds: int) -> dict:
    """On the smallest model, where they weigh the most."""
    rates, model = new_samples(), MODELS["135M"]
    with (
        vllm_engine(PITON, model) as plain,
        vllm_engine(PITON, model, VLLM_BATCH_INVARIANT="1") as invariant,
    ):
        for kind, work in WORKLOADS.items():
            for _ in range(3 * rounds):
                rates[kind]["sampled"].append(plain.rate(replace(work, sampling=SAMPLING)))
                rates[kind]["greedy"].append(plain.rate(work))
                rates[kind]["invariant"].append(invariant.rate(work))
    return rates


def growth(rounds: int) -> dict:
    rates = new_samples()
    with vllm_engine(PITON, MODELS["360M"]) as engine:
        for _ in range(rounds):
            for prompt in (512, 2048, 7000):
                rates["context"][prompt].append(engine.rate(Workload(1, prompt, 0)))
            for requests in (1, 4, 16, 64):
                rates["batch"][requests].append(engine.rate(Workload(requests, 0, 32)))
    return rates
