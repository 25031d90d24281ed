"""Race Piton against every peer, and tabulate its speed-up over the best of them.

The peers do not fit in memory together. So Piton stays loaded, and takes turns with one at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from subprocess import CalledProcessError
from typing import Any, NamedTuple

from benchmarks import peers
from benchmarks.engines import MODELS, PITON, Chat, Engine, Workload, vllm_engine
from benchmarks.speculation import PROMPTS
from benchmarks.speed import LONG_CONTEXT, WORKLOADS, warm_up
from benchmarks.tables import TITLES, median_and_range, ratio, table

GREEDY = "Chat, greedy"
# A peer runs no more rounds once it is so much further behind than another. One round is noisy.
_OUT_AFTER_ONE_ROUND, _OUT_AFTER_MORE = 1.5, 1.15

# For each peer, the rates of Piton and of that peer in each round.
Pairs = Mapping[str, Sequence[Sequence[float]]]
# Runs a round, by its index, on an engine. Returns the tokens per second by the title of a row.
Event = Callable[[Any, int], dict[str, float]]


def _random_prompts(title: str, workload: Workload, engine: Any, _: int) -> dict[str, float]:
    return {title: engine.rate(workload)}


def _long_prompt(engine: Any, _: int) -> dict[str, float]:
    titles = "Prefill of 7,000", "Decode after 7,000"
    return dict(zip(titles, engine.long_rates(LONG_CONTEXT), strict=True))


def _chat(title: str, kind: str, sampling: dict, engine: Any, index: int) -> dict[str, float]:
    return {title: engine.chat_rate(Chat([PROMPTS[kind][index % len(PROMPTS[kind])]], sampling))}


_PLAIN = [partial(_random_prompts, TITLES[kind], x) for kind, x in WORKLOADS.items()]
_SAMPLED, _WARM_UP = {"temperature": 0.7, "seed": 0}, {"max_tokens": 12}
_CHATS = [
    partial(_chat, GREEDY, "held_out", {"max_tokens": 96}),
    partial(_chat, "Chat, temperature 0.7", "held_out", {"max_tokens": 96} | _SAMPLED),
    partial(_chat, "Editing", "editing", {"max_tokens": 128}),
]


class Race(NamedTuple):
    """A key of `MODELS`, the bits of its weights, and what is timed."""

    size: str
    bits: int = 16
    events: Sequence[Event] = _PLAIN


RACES = {size: Race(size) for size in ("1.7B", "granite", "SmolLM3")} | {
    "360M": Race("360M", events=[*_PLAIN, _long_prompt]),
    "int8": Race("1.7B", 8),
    "int4": Race("1.7B", 4),
    "chat": Race("1.7B", events=_CHATS),
}


def speedups(pairs: Pairs) -> dict[str, float]:
    """Return Piton's speed-up over each peer, with the best peer first."""
    ratios = {peer: ratio(*zip(*rounds, strict=True)) for peer, rounds in pairs.items()}
    return dict(sorted(ratios.items(), key=lambda item: item[1]))


def _is_in_the_running(peer: str, pairs: Pairs) -> bool:
    ratios, limit = speedups(pairs), _OUT_AFTER_MORE if pairs[peer][1:] else _OUT_AFTER_ONE_ROUND
    return ratios[peer] < limit * min(ratios.values())


def _round(event: Event, index: int, engines: Sequence[Any]) -> dict[str, list[float]]:
    rates = defaultdict(list)
    for engine, other in zip(engines, reversed(engines), strict=True):
        # An idle vLLM worker spins for seconds. llama.cpp's programs have ended, or sleep.
        with other.suspended() if isinstance(other, Engine) else nullcontext():
            for title, rate in event(engine, index).items():
                rates[title].append(rate)
    return rates


def _field(race: Race) -> dict[str, peers.Start]:
    model = MODELS[race.size]
    return peers.for_chat(model) if race.events is _CHATS else peers.for_workloads(model, race.bits)


def _take_turns(
    event: Event, rounds: int, peer: str, engines: Sequence[Any], results: dict
) -> None:
    for index in range(rounds):
        rates = _round(event, index, engines)
        for title, pair in rates.items():
            results[title][peer].append(pair)
        print(f"  {peer}: {dict(rates)}", flush=True)
        if not any(_is_in_the_running(peer, results[title]) for title in rates):
            return


def measure(name: str, rounds: int) -> dict[str, Pairs]:
    """Run one of `RACES`. Return the `Pairs` of each row, without the peers that have failed."""
    race, results = RACES[name], defaultdict(lambda: defaultdict(list))
    options: dict = {"kv_cache_memory_bytes": 2 << 30}
    if race.events is _CHATS:
        options |= {"disable_log_stats": False, "additional_config": {"self_drafting": None}}
    quantization = f"int{race.bits}" if race.bits < 16 else None
    with vllm_engine(
        PITON, MODELS[race.size], quantization, options, VLLM_ALLOW_INSECURE_SERIALIZATION="1"
    ) as piton:
        # Otherwise the first peer alone would gain from Piton's page faults.
        piton.touch_kv_cache()
        warm_up(piton)
        for peer, start in _field(race).items():
            try:
                with start() as engine:
                    # A peer's start may have pushed Piton's weights out of the page cache.
                    warm_up(piton)
                    if race.events is _CHATS:
                        for sampling in {}, _SAMPLED:
                            engine.chat_rate(Chat(PROMPTS["chat"][:1], _WARM_UP | sampling))
                    for event in race.events:
                        _take_turns(event, rounds, peer, (piton, engine), results)
            except (RuntimeError, CalledProcessError) as error:
                print(f"  {peer} has failed: {error}", flush=True)
                # This raises if it was Piton that stopped.
                warm_up(piton)
    return results


def tabulate(names: Sequence[str], results: dict) -> str:
    """Tabulate each row of the races `names`: Piton, the best peer, and the other peers."""
    rows = []
    for name in names:
        for title, pairs in results[name].items():
            (best, speedup), *others = speedups(pairs).items()
            rates = map(median_and_range, zip(*pairs[best], strict=True))
            failed = (f"{peer} failed" for peer in _field(RACES[name]) if peer not in pairs)
            rest = "; ".join([*(f"{peer} {x:.2f}x" for peer, x in others), *failed])
            size, bits, _ = RACES[name]
            model = size if bits == 16 else f"{size}, {bits} bits"
            rows.append([model, title, *rates, f"**{speedup:.2f}x** {best}", rest])
    speeds = PITON, "Best peer", "Speed-up over it", "Over the others"
    return table(["Model", "Workload", *speeds], rows)
