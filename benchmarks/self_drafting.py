"""Measure self-drafting against Piton's own plain decode, on the prompts of prompts.toml."""

from contextlib import ExitStack
from statistics import median

from benchmarks.engines import MODELS, PITON, Chat, Engine, vllm_engine
from benchmarks.speculation import CHATS, PROMPTS
from benchmarks.speed import new_samples, warm_up
from benchmarks.tables import median_and_range, ratio, table

_SAMPLED = {"temperature": 0.7, "seed": 0}
_QUESTIONS = CHATS["batch"][0].messages
_HELD_OUT = [Chat([x], {"max_tokens": 96}) for x in PROMPTS["held_out"][-4:]]
WORKLOADS = {
    "Chat, greedy": _HELD_OUT,
    "Chat, temperature 0.7": [x._replace(sampling=x.sampling | _SAMPLED) for x in _HELD_OUT],
    "Editing": CHATS["editing"],
    "Batch of 4": [Chat(_QUESTIONS[:4], {"max_tokens": 48})],
    "Batch of 16": CHATS["batch"],
    "Batch of 64": CHATS["large batch"],
}
# The smaller models show that nothing is lost where drafts gain least.
_SMALL = "Chat, greedy", "Batch of 16", "Batch of 64"
CASES = {"1.7B": tuple(WORKLOADS), "360M": _SMALL[:1], "135M": _SMALL, "granite": _SMALL}


def _start(stack: ExitStack, size: str, setting: bool | None) -> Engine:
    options = {"kv_cache_memory_bytes": 2 << 30, "disable_log_stats": False}
    options["additional_config"] = {"self_drafting": setting}
    engine = stack.enter_context(vllm_engine(PITON, MODELS[size], options=options))
    warm_up(engine)
    return engine


def measure(rounds: int) -> dict:
    """Return the output tokens per second of each case, "off" and by "default"."""
    figures = {}
    for size, kinds in CASES.items():
        rates = figures[size] = new_samples()
        with ExitStack() as stack:
            engines = {"off": _start(stack, size, False), "default": _start(stack, size, None)}
            for kind in kinds * rounds:
                turns = [[x.chat(chat) for x in engines.values()] for chat in WORKLOADS[kind]]
                assert all(off.tokens == on.tokens for off, on in turns), "tokens differ"
                for name, results in zip(engines, zip(*turns, strict=True), strict=True):
                    decoded = sum(result.num_decoded for result in results)
                    rates[kind][name].append(decoded / sum(x.decode_seconds for x in results))
        print(f"  {size} is done", flush=True)
    return figures


def tabulate(results: dict) -> str:
    """Tabulate decode with self-drafting against decode without."""
    rows = [
        [
            size,
            kind,
            *(median_and_range(rates[name]) for name in ("off", "default")),
            f"**{ratio(rates['default'], rates['off']):.2f}x**",
        ]
        for size, by_kind in results["self"].items()
        for kind, rates in by_kind.items()
    ]
    return table(["Model", "Workload", "Without drafts", "Default settings", "Speed-up"], rows)


def tabulate_starts(results: dict) -> str:
    """Tabulate the seconds that self-drafting adds to a start."""
    rows = [
        [
            start,
            *map(median_and_range, seconds.values()),
            f"**{median(seconds['default']) - median(seconds['off']):+.1f}**",
        ]
        for start, seconds in results["copy"].items()
    ]
    return table(["Seconds", "Without drafts", "Default settings", "Difference"], rows)
