"""Measure SmolLM2 as a MindSpore Cell, replayed and eager, against the torch model."""

from contextlib import ExitStack

from benchmarks.engines import MODELS, PITON, vllm_engine
from benchmarks.speed import WORKLOADS, new_samples, warm_up

OPTIONS = {
    "mindspore": {"model_impl": "mindspore", "dtype": "float32"},
    "float32": {"dtype": "float32"},
    "eager": {"model_impl": "mindspore", "dtype": "float32", "enforce_eager": True},
    "bfloat16": {},
}


def measure(rounds: int) -> dict:
    """Return the tokens per second of each engine, by workload."""
    rates = new_samples()
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(vllm_engine(PITON, MODELS["135M"], options=options))
            for name, options in OPTIONS.items()
        }
        for engine in engines.values():
            warm_up(engine)
        for _ in range(rounds):
            for kind, workload in WORKLOADS.items():
                for name, engine in engines.items():
                    rates[kind][name].append(engine.rate(workload))
    return rates
