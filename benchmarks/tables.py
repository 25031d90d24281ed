"""The tables of docs/reference/performance.md. Each takes the results of compare.py, by part."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.engines import GGUF_TYPES, LLAMA_CPP, MODELS, PITON, SMOL, VLLM_CPU, download

ENGINES = PITON, VLLM_CPU, LLAMA_CPP
TITLES = {"decode": "Decode, one request", "prefill": "Prefill", "batch": "Batch of 16"}
LONG_TITLES = {"long prefill": "Prefill of 7,000", "long decode": "Decode after 7,000"}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def spread(values: Sequence[float], scale: float = 1) -> str:
    digits = 1 if median(values) * scale < 100 else 0
    low, middle, high = (f"{each(values) * scale:,.{digits}f}" for each in (min, median, max))
    return f"{middle} ({low}-{high})"


def ratio(own: Sequence[float], other: Sequence[float]) -> float:
    """The median over the rounds, so that a slow spell of the machine hits both sides."""
    return median(mine / theirs for mine, theirs in zip(own, other, strict=True))


def lead(rates: Mapping[str, Sequence[float]]) -> float:
    return min(ratio(rates[PITON], rates[peer]) for peer in (VLLM_CPU, LLAMA_CPP))


def against_peers(rates: Mapping[str, Sequence[float]]) -> list[str]:
    return [*(spread(rates[name]) for name in ENGINES), f"{lead(rates):.2f}x"]


def limits(results: dict, sizes: Iterable[str]) -> str:
    read, multiply = (
        spread([rate for size in sizes for rate in results[size]["limits"][name]], 1e-9)
        for name in ("read", "multiply")
    )
    return f"The machine's limits between the turns: {read} GB/s read, {multiply} GFLOP/s."


def peers(results: dict) -> str:
    rows = []
    for kind, title in TITLES.items():
        rows += [[title, size, *against_peers(results[size][kind])] for size in SMOL]
        mean = geometric_mean(lead(results[size][kind]) for size in SMOL)
        rows.append([title, "geometric mean", "", "", "", f"**{mean:.2f}x**"])
    for kind, title in LONG_TITLES.items():
        rows.append([title, "360M", *against_peers(results["360M"][kind])])
    capture = ", ".join(f"{results[size]['capture'][PITON][0]:.1f} s on {size}" for size in SMOL)
    return (
        table(["Work", "SmolLM2", *ENGINES, "Piton over the better peer"], rows)
        + f"\n\nCapture adds {capture} to the start-up.\n{limits(results, SMOL)}"
    )


def granite(results: dict) -> str:
    rows = [[title, *against_peers(results["granite"][kind])] for kind, title in TITLES.items()]
    return (
        table(["Work", *ENGINES, "Piton over the better peer"], rows)
        + f"\n\n{limits(results, ['granite'])}"
    )


def quantized(weights: str, sizes: Sequence[str], results: dict) -> str:
    theirs, others, rows = GGUF_TYPES[weights], (LLAMA_CPP, "bf16"), []
    for kind in ("decode", "prefill"):
        leads = []
        for size in sizes:
            rates = results[f"{weights}-{size}"][kind]
            leads.append([ratio(rates[PITON], rates[other]) for other in others])
            speeds = (spread(rates[name]) for name in (PITON, *others))
            rows.append([TITLES[kind], size, *speeds, *(f"{each:.2f}x" for each in leads[-1])])
        if len(sizes) > 1:
            means = (f"**{geometric_mean(each):.2f}x**" for each in zip(*leads, strict=True))
            rows.append([TITLES[kind], "geometric mean", "", "", "", *means])
    engines = f"Piton {weights}", f"llama.cpp {theirs}", "Piton bf16"
    return table(["Work", "Model", *engines, f"Over {theirs}", "Over bf16"], rows)


def quality(results: dict) -> str:
    rows = [
        [engine, name, f"{value:.3f}", "" if name == "bf16" else f"{value / own['bf16'] - 1:+.2%}"]
        for engine, own in results["quality"].items()
        for name, value in own.items()
    ]
    return table(["Engine", "Type", "Perplexity", "Rise over its own bf16"], rows)


def speculation(results: dict) -> str:
    rows = [
        [
            TITLES.get(kind, kind.capitalize()),
            f"`{method}`",
            spread(own["plain"]["decode"]),
            spread(own[method]["decode"]),
            f"**{ratio(own[method]['decode'], own['plain']['decode']):.2f}x**",
            f"{ratio(own[method]['whole'], own['plain']['whole']):.2f}x",
            " / ".join(f"{100 * median(own[method][n]):.0f}" for n in ("accepted", "drafted")),
        ]
        for kind, own in results["speculation"].items()
        for method in ("ngram", "draft_model")
    ]
    header = "Work", "Method", "Plain", "Speculating", "Decode", "With the prompt"
    return table([*header, "Accepted / drafted, in 100 tokens"], rows)


def latent(results: dict) -> str:
    import benchmarks.mla

    return benchmarks.mla.table(results["latent"])


def sparse(results: dict) -> str:
    rows = [
        [
            requests,
            spread(own["dense"], 1e3),
            spread(own["sparse"], 1e3),
            f"**{ratio(own['dense'], own['sparse']):.2f}x**",
        ]
        for requests, own in results["sparse"].items()
    ]
    return table(["Requests", "Dense", "Indexer and sparse attention", "Speed"], rows)


def embedding(results: dict) -> str:
    rows = []
    for kind, own in results["embedding"].items():
        size = max(own.keys() - {PITON}, key=lambda each: median(own[each]))
        lead = f"**{ratio(own[PITON], own[size]):.2f}x**"
        rows.append([kind, spread(own[PITON]), spread(own[size]), size, lead])
    return table(["Texts", PITON, "sentence-transformers", "Its best batch size", "Speed"], rows)


def adapter(results: dict) -> str:
    rows = [
        [
            size,
            spread(own["plain"]),
            *(
                f"{spread(own[x])}, **{ratio(own[x], own['plain']) - 1:+.1%}**"
                for x in ("adapter", "unused")
            ),
        ]
        for size, own in results["adapter"].items()
    ]
    return table(["SmolLM2", "Plain", "With the adapter", "`--enable-lora` alone"], rows)


def cells(results: dict) -> str:
    rows = []
    for kind, title in TITLES.items():
        own = results["cells"][kind]
        rows.append(
            [title, *map(spread, own.values()), f"{ratio(own['mindspore'], own['float32']):.2f}x"]
        )
    header = [
        "Work",
        "MindSpore, float32",
        "Ordinary, float32",
        "Ordinary, bfloat16",
        "Over float32",
    ]
    return table(header, rows)


def context(results: dict) -> str:
    one, *_ = results["context"].values()
    rows = [
        [name, *(f"{spread(own[kind])}, **{ratio(own[kind], one[kind]):.2f}x**" for kind in own)]
        for name, own in results["context"].items()
    ]
    return table(["Layout", "Prefill", "Decode after it"], rows)


def split(results: dict) -> str:
    own, first = results["split"], results["split"]["first token"]
    ways = {
        "single": "One server",
        "by layer": "Split",
        "whole": "Split, whole cache after prefill",
    }
    firsts = [
        [title, spread(first[way], 1e3), f"**{ratio(first[way], first['single']):.2f}x**"]
        for way, title in ways.items()
    ]
    gaps = [
        [
            title,
            *(spread(own[way][kind], 1e3) for kind in ("idle", "worst idle", "worst")),
            f"**{ratio(own[way]['worst'], own[way]['idle']):.1f}x**",
        ]
        for way, title in (("single", "One server"), ("split", "Split"))
    ]
    heads = ["Gap, ms", "Alone, median", "Alone, worst", "Beside prompts, worst", "Over the median"]
    return (
        f"{table(['First token', 'ms', 'Over one server'], firsts)}\n\n"
        f"The prompts have {own['prompt']['tokens'][0]:,} tokens. The transfer alone takes "
        f"{ratio(first['transfer'], first['single']):.0%} of one server's time.\n\n"
        f"{table(heads, gaps)}"
    )


def ranks(results: dict) -> str:
    own, (whole,) = results["ranks"], results["ranks"]["weights"]["one"]
    rows = [
        [
            title,
            spread(own[kind]["one"]),
            spread(own[kind]["two"]),
            f"**{ratio(own[kind]['two'], own[kind]['one']):.0%}**",
        ]
        for kind, title in TITLES.items()
        if kind in own
    ]
    part = max(own["weights"]["two"])
    rows.append(
        [
            "GiB of weights in a rank",
            f"{whole / 2**30:.2f}",
            f"{part / 2**30:.2f}",
            f"**{part / whole:.0%}**",
        ]
    )
    shared, gloo = own["all-reduce"]["shared memory"], own["all-reduce"]["gloo"]
    return (
        f"{table(['Work', 'One rank', 'Two ranks', 'Two over one'], rows)}\n\n"
        f"An all-reduce of one token takes {spread(shared, 1e6)} µs in shared memory and "
        f"{spread(gloo, 1e6)} µs on gloo: **{ratio(gloo, shared):.0f}x**."
    )


def options(results: dict) -> str:
    rates = results["options"]
    rows = [
        [
            title,
            *(
                f"{ratio(rates[kind]['greedy'], rates[kind][name]) - 1:+.1%}"
                for name in ("sampled", "invariant")
            ),
        ]
        for kind, title in TITLES.items()
    ]
    return table(
        ["Time over greedy", "Temperature, top-p and penalties", "`VLLM_BATCH_INVARIANT=1`"], rows
    )


def growth(results: dict) -> str:
    rates, model = results["growth"], MODELS["360M"]
    config = json.loads(Path(download(model), "config.json").read_text())
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    cached = width * config["num_key_value_heads"] // config["num_attention_heads"]
    weights = layers * width * (2 * width + 2 * cached + 3 * config["intermediate_size"])

    def rows(title: str, measured: dict, operations) -> list[list[str]]:
        seconds = {int(count): int(count) / median(each) for count, each in measured.items()}
        least = min(seconds)
        return [
            [
                title.format(n),
                f"{operations(n) / operations(least):.1f}x",
                f"{seconds[n] / seconds[least]:.1f}x",
            ]
            for n in seconds
        ]

    return table(
        ["Work", "Arithmetic", "Time"],
        rows("Prefill of {:,}", rates["context"], lambda n: n * (weights + layers * width * n))
        + rows("Decode step of {}", rates["batch"], lambda n: n),
    )


def serving(results: dict) -> str:
    rows = [
        [
            name,
            f"{own['median_ttft_ms']:,.0f} ms",
            f"{own['median_tpot_ms']:.1f} ms",
            f"{own['output_throughput']:.1f}",
        ]
        for name, own in results["serving"].items()
    ]
    return table(["Server", "Time to first token", "Time per token", "Generated tokens/s"], rows)
