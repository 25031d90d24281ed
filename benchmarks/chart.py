"""Draw the bar chart of SmolLM2's tokens per second on Piton and the two baselines."""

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
