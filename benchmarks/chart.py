"""Draw the charts of the docs: SmolLM2's speed on each engine, and the weight formats."""

from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt

from benchmarks.engines import LLAMA_CPP, PITON, SMOL, VLLM_CPU
from benchmarks.tables import TITLES

COLOURS = {PITON: "#1f6fb2", VLLM_CPU: "#e0a030", LLAMA_CPP: "#8c8c8c"}


def draw(results: dict, file: Path) -> None:
    """Write the chart to `file`, with one panel for each workload."""
    sizes = list(SMOL)
    figure, axes = plt.subplots(1, len(TITLES), figsize=(11, 3.4), layout="constrained")
    for plot, (kind, title) in zip(axes, TITLES.items(), strict=True):
        for nth, (name, colour) in enumerate(COLOURS.items()):
            heights = [median(results[size][kind][name]) for size in sizes]
            offsets = [index + (nth - 1) * 0.28 for index in range(len(sizes))]
            bars = plot.bar(offsets, heights, 0.26, color=colour, label=name)
            plot.bar_label(bars, fmt="%.0f", fontsize=8)
        plot.set(title=title, xticks=range(len(sizes)), xticklabels=sizes)
        plot.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("tokens/s")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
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
