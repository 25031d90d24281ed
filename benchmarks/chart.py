"""Draw the charts of the docs: SmolLM2's speed on each engine, and the weight formats."""

from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt

from benchmarks.engines import LLAMA_CPP, PITON
from benchmarks.race import GREEDY, speedups
from benchmarks.tables import TITLES

COLOURS = {PITON: "#1f6fb2", LLAMA_CPP: "#8c8c8c"}


def draw(results: dict, file: Path) -> None:
    """Write the chart of each engine's speed on SmolLM2-1.7B, relative to Piton's, to `file`."""
    events = {f"{GREEDY}, with drafts": results["chat"][GREEDY]}
    events |= {f"{x}, no drafts": results["1.7B"][x] for x in TITLES.values()}
    figure, axes = plt.subplots(2, 2, figsize=(10, 4.6), sharex=True, layout="constrained")
    for plot, (title, pairs) in zip(axes.flat, events.items(), strict=True):
        shares = {PITON: 1.0} | {peer: 1 / x for peer, x in speedups(pairs).items()}
        colours = [COLOURS[PITON if name == PITON else LLAMA_CPP] for name in shares]
        bars = plot.barh(list(shares), list(shares.values()), color=colours)
        plot.bar_label(bars, fmt="{:.0%}", fontsize=8, padding=2)
        plot.set(title=title, xticks=[], xmargin=0.12)
        plot.invert_yaxis()
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=110)


def draw_formats(formats: dict, file: Path) -> None:
    """Write the chart of each format's KL divergence against its size and its speed to `file`."""
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), sharey=True, layout="constrained")
    for name, figures in formats.items():
        for engine, quality in figures["quality"].items():
            speeds = (median(figures["speed"][kind][engine]) for kind in ("decode", "prefill"))
            for plot, x in zip(axes, (quality["bytes"] / 2**20, *speeds), strict=True):
                plot.scatter(x, quality["kl"], color=COLOURS[engine], label=engine)
                # The two engines' sizes for one file are too close for two names.
                if engine == PITON or plot is not axes[0]:
                    shift, side = ((6, -5), "left") if engine == PITON else ((-6, -1), "right")
                    offset = {"xytext": shift, "textcoords": "offset points", "ha": side}
                    plot.annotate(name, (x, quality["kl"]), fontsize=8, **offset)
    titles = "Weights, MiB", "Decode, tokens/s", "Prefill, tokens/s"
    for plot, title in zip(axes, titles, strict=True):
        plot.set(xlabel=title, yscale="log", xmargin=0.25, ymargin=0.1)
        plot.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("KL divergence (lower is better)")
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles[:2], labels[:2], loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(file, dpi=110)
