"""A long prompt on one core, and split over two."""

from contextlib import ExitStack

from benchmarks.engines import MODELS, PITON, vllm_engine
from benchmarks.speed import LONG_CONTEXT, new_samples, warm_up

LAYOUTS = {
    "One rank": {},
    "Two ranks, whole caches": {"prefill_context_parallel_size": 2},
    "Two ranks, half a cache each": {
        "prefill_context_parallel_size": 2,
        "decode_context_parallel_size": 2,
    },
}


def measure(rounds: int) -> dict:
    figures, one_core = new_samples(), {"additional_config": {"cpu_threads": 1}}
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(vllm_engine(PITON, MODELS["360M"], options=own | one_core))
            for name, own in LAYOUTS.items()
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
