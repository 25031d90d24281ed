"""Measure a long prompt on one core, and on two with context parallelism (PCP and DCP)."""

from contextlib import ExitStack

from benchmarks.engines import MODELS, PITON, vllm_engine
from benchmarks.speed import LONG_CONTEXT, new_samples, warm_up

LAYOUTS = {
    "One rank": {},
    "PCP 2": {"prefill_context_parallel_size": 2},
    "PCP 2 and DCP 2": {
        "prefill_context_parallel_size": 2,
        "decode_context_parallel_size": 2,
    },
}


def measure(rounds: int) -> dict:
    """Return the prefill and decode rates of each layout."""
    figures, one_core = new_samples(), {"additional_config": {"cpu_threads": 1}}
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(vllm_engine(PITON, MODELS["360M"], options=sizes | one_core))
            for name, sizes in LAYOUTS.items()
        }
        for engine in engines.values():
            warm_up(engine)
        for _ in range(rounds):
            for name, engine in engines.items():
                for kind, rate in zip(
                    ("prefill", "decode"), engine.long_rates(LONG_CONTEXT), strict=True
                ):
                    figures[name][kind].append(rate)
    return figures
