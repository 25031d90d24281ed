"""Measure decode, prefill and batch throughput in tokens per second.

The engines of a comparison all stay loaded and take turns, so each is idle outside its turn.
"""

from collections import defaultdict
from dataclasses import replace

from benchmarks.engines import MODELS, PITON, Engine, Workload, vllm_engine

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
    """Return an empty table of measurements, to be filled as `[workload][engine].append(x)`."""
    return defaultdict(lambda: defaultdict(list))


def warm_up(engine: Engine) -> None:
    """Run two short workloads, so that first-use costs stay out of the measurements."""
    engine.rate(Workload(2, 128, 4))
    engine.rate(Workload(1, 64, 4))


def option_costs(rounds: int) -> dict:
    """Measure sampling and batch invariance on the smallest model, where they cost the most."""
    rates, model = new_samples(), MODELS["135M"]
    with (
        vllm_engine(PITON, model) as default,
        vllm_engine(PITON, model, VLLM_BATCH_INVARIANT="1") as invariant,
    ):
        for kind, workload in WORKLOADS.items():
            for _ in range(3 * rounds):
                rates[kind]["sampled"].append(default.rate(replace(workload, sampling=SAMPLING)))
                rates[kind]["greedy"].append(default.rate(workload))
                rates[kind]["invariant"].append(invariant.rate(workload))
    return rates


def scaling(rounds: int) -> dict:
    """Measure prefill at several prompt lengths, and decode at several batch sizes."""
    rates = new_samples()
    with vllm_engine(PITON, MODELS["360M"]) as engine:
        for _ in range(rounds):
            for prompt_len in (512, 2048, 7000):
                rates["context"][prompt_len].append(engine.rate(Workload(1, prompt_len, 0)))
            for num_requests in (1, 4, 16, 64):
                rates["batch"][num_requests].append(engine.rate(Workload(num_requests, 0, 32)))
    return rates
