"""Format the results of compare.py as the Markdown tables of docs/reference/performance.md.

Each table's function takes all results, keyed by the name of the benchmark.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.engines import IK_LLAMA_CPP, LLAMA_CPP, MODELS, PITON, download

TITLES = {"decode": "Decode, one request", "prefill": "Prefill", "batch": "Batch of 16"}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def median_and_range(values: Sequence[float], scale: float = 1) -> str:
    """Format `values`, times `scale`, as "median (min-max)"."""
    digits = 1 if median(values) * scale < 100 else 0
    low, middle, high = (f"{stat(values) * scale:,.{digits}f}" for stat in (min, median, max))
    return f"{middle} ({low}-{high})" if len(values) > 1 else middle


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Return the median of the ratios by round, so that a slow spell affects both sides alike."""
    return median(a / b for a, b in zip(numerators, denominators, strict=True))


def gguf_speed(results: dict) -> str:
    """Tabulate the same GGUF files on Piton, llama.cpp and ik_llama.cpp."""
    peers, rows = (LLAMA_CPP, IK_LLAMA_CPP), []
    for kind, title in TITLES.items():
        for name, figures in results["formats"].items():
            if LLAMA_CPP in (rates := figures["speed"].get(kind, {})):
                speedup, best = min((ratio(rates[PITON], rates[x]), x) for x in peers)
                speeds = (median_and_range(rates[x]) for x in (PITON, *peers))
                rows.append([title, name, *speeds, f"**{speedup:.2f}x** {best}"])
    return table(["Workload", "File", PITON, *peers, "Speed-up over the faster"], rows)


def formats(results: dict) -> str:
    """Tabulate each weight format's size, quality and speed."""
    rows = [
        [
            name,
            engine,
            f"{x['bytes'] / 2**20:,.0f}",
            f"{x['kl']:.4f}",
            f"{x['top1']:.1%}",
            *(f"{median(figures['speed'][kind][engine]):.1f}" for kind in ("decode", "prefill")),
        ]
        for name, figures in results["formats"].items()
        for engine, x in figures["quality"].items()
    ]
    quality = "KL divergence", "Top-1 agreement"
    return table(["Format", "Engine", "Weights, MiB", *quality, "Decode", "Prefill"], rows)


def perplexity(results: dict) -> str:
    """Tabulate each engine's perplexity in each weight format."""
    rows = [
        [engine, name, f"{x:.3f}", "" if name == "bf16" else f"{x / by_format['bf16'] - 1:+.2%}"]
        for engine, by_format in results["quality"].items()
        for name, x in by_format.items()
    ]
    return table(["Engine", "Format", "Perplexity", "Change from the engine's bf16"], rows)


def speculation(results: dict) -> str:
    """Tabulate speculative decoding against decoding without drafts."""
    rows = [
        [
            (TITLES | {"large batch": "Batch of 64"}).get(kind, kind.capitalize()),
            f"`{method}`",
            median_and_range(runs["plain"]["decode"]),
            median_and_range(runs[method]["decode"]),
            f"**{ratio(runs[method]['decode'], runs['plain']['decode']):.2f}x**",
            f"{ratio(runs[method]['whole'], runs['plain']['whole']):.2f}x",
            " / ".join(f"{100 * median(runs[method][n]):.0f}" for n in ("accepted", "drafted")),
        ]
        for kind, runs in results["speculation"].items()
        for method in ("ngram", "draft_model")
    ]
    header = "Workload", "Method", "Without drafts", "With drafts", "Decode speed-up"
    return table([*header, "End-to-end speed-up", "Accepted / drafted per 100 tokens"], rows)


def mla(results: dict) -> str:
    """Tabulate the MLA decode kernel against the CPU's peak FLOP rate."""
    import benchmarks.mla

    return benchmarks.mla.table(results["latent"])


def dsa(results: dict) -> str:
    """Tabulate the milliseconds of a DSA decode step against dense MLA."""
    rows = [
        [
            num_requests,
            median_and_range(seconds["dense"], 1e3),
            median_and_range(seconds["sparse"], 1e3),
            f"**{ratio(seconds['dense'], seconds['sparse']):.2f}x**",
        ]
        for num_requests, seconds in results["sparse"].items()
    ]
    return table(["Requests", "Dense MLA", "DSA", "Speed-up"], rows)


def embedding(results: dict) -> str:
    """Tabulate texts per second against sentence-transformers at its best batch size."""
    rows = []
    for kind, rates in results["embedding"].items():
        best = max(rates.keys() - {PITON}, key=lambda batch_size: median(rates[batch_size]))
        speedup = f"**{ratio(rates[PITON], rates[best]):.2f}x**"
        rows.append([kind, *(median_and_range(rates[x]) for x in (PITON, best)), best, speedup])
    return table(["Texts", PITON, "sentence-transformers", "Its best batch size", "Speed-up"], rows)


def lora(results: dict) -> str:
    """Tabulate the decode rate with a LoRA adapter, and with LoRA enabled but unused."""
    rows = [
        [
            size,
            median_and_range(rates["plain"]),
            *(
                f"{median_and_range(rates[x])}, **{ratio(rates[x], rates['plain']) - 1:+.1%}**"
                for x in ("adapter", "unused")
            ),
        ]
        for size, rates in results["adapter"].items()
    ]
    return table(["SmolLM2", "Without LoRA", "With the adapter", "`--enable-lora` alone"], rows)


def startup(results: dict) -> str:
    """Tabulate start-up times, idle memory and the decode rate with the weight cache."""
    rows = [
        [
            case,
            *(median_and_range(figures[x]) for x in ("uncached", "first", "second")),
            *(f"{median(figures[x]) / 1e9:.2f}" for x in ("one server", "two servers")),
            f"{ratio(figures['decode cached'], figures['decode uncached']):.2f}x",
        ]
        for case, figures in results["startup"].items()
    ]
    starts = (f"{x}, s" for x in ("Start without the cache", "First start", "Second start"))
    memory = "One server, GB", "Two servers, GB"
    return table(["SmolLM2", *starts, *memory, "Decode, cached / uncached"], rows)


def mindspore_cells(results: dict) -> str:
    """Tabulate a MindSpore Cell against the torch model."""
    rows = []
    for kind, title in TITLES.items():
        rates = results["cells"][kind]
        relative = (f"{ratio(rates[x], rates['float32']):.2f}x" for x in ("mindspore", "eager"))
        rows.append([title, *map(median_and_range, rates.values()), *relative])
    engines = "Cell, float32", "torch, float32", "Eager Cell, float32", "torch, bfloat16"
    ratios = "Cell / torch in float32", "Eager Cell / torch in float32"
    return table(["Workload", *engines, *ratios], rows)


def context_parallel(results: dict) -> str:
    """Tabulate a long prompt's prefill and decode under PCP and DCP, relative to one rank."""
    one_rank, *_ = results["context"].values()
    rows = [
        [
            layout,
            *(
                f"{median_and_range(rates[kind])}, **{ratio(rates[kind], one_rank[kind]):.2f}x**"
                for kind in rates
            ),
        ]
        for layout, rates in results["context"].items()
    ]
    return table(["Layout", "Prefill", "Decode after the prompt"], rows)


def disaggregation(results: dict) -> str:
    """Tabulate time to first token and inter-token latency, with and without P/D disaggregation."""
    figures, ttft = results["split"], results["split"]["first token"]
    setups = {
        "single": "One server",
        "by layer": "Disaggregated",
        "whole": "Disaggregated, transfer after the prefill",
    }
    ttft_rows = [
        [
            title,
            median_and_range(ttft[setup], 1e3),
            f"**{ratio(ttft[setup], ttft['single']):.2f}x**",
        ]
        for setup, title in setups.items()
    ]
    latency_rows = [
        [
            title,
            *(median_and_range(figures[setup][x], 1e3) for x in ("idle", "worst idle", "worst")),
            f"**{ratio(figures[setup]['worst'], figures[setup]['idle']):.1f}x**",
        ]
        for setup, title in (("single", "One server"), ("split", "Disaggregated"))
    ]
    latency_header = [
        "Inter-token latency, ms",
        "Alone, median",
        "Alone, worst",
        "During prefills, worst",
        "Relative to the median alone",
    ]
    return (
        f"{table(['Setup', 'Time to first token, ms', 'Relative to one server'], ttft_rows)}\n\n"
        f"The prompts have {figures['prompt']['tokens'][0]:,} tokens. The transfer alone takes "
        f"{ratio(ttft['transfer'], ttft['single']):.0%} of one server's time.\n\n"
        f"{table(latency_header, latency_rows)}"
    )


def tensor_parallel(results: dict) -> str:
    """Tabulate two TP ranks against one, and the shared-memory all-reduce against gloo."""
    figures = results["ranks"]
    rows = [
        [
            title,
            median_and_range(figures[kind]["one"]),
            median_and_range(figures[kind]["two"]),
            f"**{ratio(figures[kind]['two'], figures[kind]['one']):.0%}**",
        ]
        for kind, title in TITLES.items()
        if kind in figures
    ]
    (whole,), shard = figures["weights"]["one"], max(figures["weights"]["two"])
    rows.append(
        [
            "GiB of weights per rank",
            f"{whole / 2**30:.2f}",
            f"{shard / 2**30:.2f}",
            f"**{shard / whole:.0%}**",
        ]
    )
    shared, gloo = figures["all-reduce"]["shared memory"], figures["all-reduce"]["gloo"]
    return (
        f"{table(['Workload', 'TP 1', 'TP 2', 'TP 2 / TP 1'], rows)}\n\n"
        f"An all-reduce of one token takes {median_and_range(shared, 1e6)} µs in shared memory and "
        f"{median_and_range(gloo, 1e6)} µs on gloo: **{ratio(gloo, shared):.0f}x**."
    )


def option_costs(results: dict) -> str:
    """Tabulate the extra time that sampling and batch invariance take over greedy decoding."""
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
    options = "Temperature, top-p and penalties", "`VLLM_BATCH_INVARIANT=1`"
    return table(["Extra time over greedy", *options], rows)


def scaling(results: dict) -> str:
    """Tabulate how the time grows with prompt length and batch size, beside the growth in FLOPs."""
    rates, model = results["growth"], MODELS["360M"]
    config = json.loads(Path(download(model), "config.json").read_text())
    hidden, num_layers = config["hidden_size"], config["num_hidden_layers"]
    kv_size = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    num_weights = num_layers * hidden * (2 * hidden + 2 * kv_size + 3 * config["intermediate_size"])

    def rows(title: str, rates_by_size: dict, flops) -> list[list[str]]:
        seconds = {int(size): int(size) / median(x) for size, x in rates_by_size.items()}
        smallest = min(seconds)
        return [
            [
                title.format(size),
                f"{flops(size) / flops(smallest):.1f}x",
                f"{seconds[size] / seconds[smallest]:.1f}x",
            ]
            for size in seconds
        ]

    def prefill_flops(num_tokens: int) -> int:
        return num_tokens * (num_weights + num_layers * hidden * num_tokens)

    return table(
        ["Workload", "FLOPs", "Time"],
        rows("Prefill of {:,}", rates["context"], prefill_flops)
        + rows("Decode step of {}", rates["batch"], lambda num_requests: num_requests),
    )


def serving(results: dict) -> str:
    """Tabulate `vllm bench serve` for Piton and the peers that are vLLM too."""
    rows = [
        [
            name,
            f"{figures['median_ttft_ms']:,.0f} ms",
            f"{figures['median_tpot_ms']:.1f} ms",
            f"{figures['output_throughput']:.1f}",
        ]
        for name, figures in results["serving"].items()
    ]
    header = "Server", "Time to first token", "Time per output token", "Output tokens/s"
    return table(header, rows)
