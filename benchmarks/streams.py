"""Measure how long a stream waits while long prompts are prefilled beside it."""

from contextlib import ExitStack

from benchmarks.engines import MODELS, PITON, vllm_engine
from benchmarks.speed import new_samples, warm_up
from benchmarks.tables import median_and_range, ratio, table

PROMPT_LEN, NUM_PROMPTS = 1500, 2
SETTINGS = {"whole": {"prefill_tokens_beside_decode": 0}, "default": {}}


def measure(rounds: int) -> dict:
    """Return the seconds of `Engine.stream_gaps`, by model and by settings."""
    figures = {}
    for size in "135M", "1.7B":
        samples = figures[size] = new_samples()
        with ExitStack() as stack:
            engines = {
                name: stack.enter_context(
                    vllm_engine(PITON, MODELS[size], options={"additional_config": settings})
                )
                for name, settings in SETTINGS.items()
            }
            for engine in engines.values():
                warm_up(engine)
            for name, engine in list(engines.items()) * rounds:
                seconds = engine.stream_gaps(PROMPT_LEN, NUM_PROMPTS)
                for kind, value in zip(("median", "worst", "prompts"), seconds, strict=True):
                    samples[name][kind].append(value)
    return figures


def tabulate(results: dict) -> str:
    """Tabulate the stream's gaps, and the time that the prompts take."""
    rows = [
        [
            size,
            title,
            *(median_and_range(x[name][kind], 1e3) for kind in ("median", "worst")),
            f"**{ratio(x[name]['worst'], x[name]['median']):.1f}x**",
            f"{ratio(x[name]['prompts'], x['whole']['prompts']):.2f}x",
        ]
        for size, x in results["streams"].items()
        for name, title in (("whole", "0"), ("default", "default"))
    ]
    gaps = "Median gap alone, ms", "Worst gap, ms", "Worst / median"
    return table(["SmolLM2", "`prefill_tokens_beside_decode`", *gaps, "Time of the prompts"], rows)
