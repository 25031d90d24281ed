"""Rewrite the generated tables of docs/reference/performance.md from the benchmark results."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks import chart, core_tables, kv_store, race, self_drafting, streams, tables

DOCS = Path(__file__).parents[1] / "docs/reference"
GENERATED_BLOCK = re.compile(r"(<!-- (\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)

# For each marker in the page: the function that writes its table, and the benchmarks that it needs.
TABLES = {
    **{
        marker: (partial(race.tabulate, names), names)
        for marker, names in {
            "chat": ["chat"],
            "peers": ["1.7B", "granite"],
            "sizes": ["360M", "SmolLM3"],
            "quantized": ["int8", "int4"],
        }.items()
    },
    "gguf": (tables.gguf_speed, ["formats"]),
    "formats": (tables.formats, ["formats"]),
    "quality": (tables.perplexity, ["quality"]),
    "self": (self_drafting.tabulate, ["self"]),
    "copy": (self_drafting.tabulate_starts, ["copy"]),
    "streams": (streams.tabulate, ["streams"]),
    "store": (kv_store.tabulate, ["store"]),
    "speculation": (tables.speculation, ["speculation"]),
    "latent": (tables.mla, ["latent"]),
    "sparse": (tables.dsa, ["sparse"]),
    "embedding": (tables.embedding, ["embedding"]),
    "adapter": (tables.lora, ["adapter"]),
    "startup": (tables.startup, ["startup"]),
    "cells": (tables.mindspore_cells, ["cells"]),
    "cores": (core_tables.curve, ["cores"]),
    "many": (core_tables.many_cores, ["many"]),
    "loading": (core_tables.loading, ["loading"]),
    "ranks": (tables.tensor_parallel, ["ranks"]),
    "context": (tables.context_parallel, ["context"]),
    "split": (tables.disaggregation, ["split"]),
    "options": (tables.option_costs, ["options"]),
    "growth": (tables.scaling, ["growth"]),
    "serving": (tables.serving, ["serving"]),
}


def measured_on(benchmarks: Sequence[str], machines: Mapping[str, str]) -> str:
    """Return the sentence that says on which machine each of the benchmarks ran."""
    groups: dict[str, list[str]] = {}
    for name in benchmarks:
        groups.setdefault(machines[name], []).append(name)
    if len(groups) == 1:
        return f"Measured on {machines[benchmarks[0]]}."
    return " ".join(f"Measured on {cpu}: {', '.join(names)}." for cpu, names in groups.items())


def write(results: dict, docs: Path = DOCS) -> str:
    """Rewrite each table whose benchmarks all have results, and return the text of those tables."""
    machines = results["machines"]
    texts = {
        marker: f"{measured_on(benchmarks, machines)}\n\n{table(results)}\n"
        for marker, (table, benchmarks) in TABLES.items()
        if machines.keys() >= set(benchmarks)
    }
    page = docs / "performance.md"
    page.write_text(
        GENERATED_BLOCK.sub(
            lambda match: match[1] + texts.get(match[2], match[3]) + match[4], page.read_text()
        )
    )
    if texts.keys() >= {"chat", "peers"}:
        chart.draw(results, docs / "performance.png")
    if "formats" in texts:
        chart.draw_formats(results["formats"], docs / "formats.png")
    return "\n".join(f"{marker}: {text}" for marker, text in texts.items())
