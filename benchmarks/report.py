"""Rewrites each marked table of docs/reference/performance.md whose parts have results."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.engines import MODELS, SMOL

DOCS = Path(__file__).parents[1] / "docs/reference"
MARKED = re.compile(r"(<!-- (\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)

# By marker: what writes the table, and the parts that it needs.
TABLES = {
    "peers": (tables.peers, list(SMOL)),
    "granite": (tables.granite, ["granite"]),
    "int8": (partial(tables.quantized, "int8", list(MODELS)), [f"int8-{size}" for size in MODELS]),
    "int4": (partial(tables.quantized, "int4", ["1.7B"]), ["int4-1.7B"]),
    "quality": (tables.quality, ["quality"]),
    "speculation": (tables.speculation, ["speculation"]),
    "latent": (tables.latent, ["latent"]),
    "sparse": (tables.sparse, ["sparse"]),
    "embedding": (tables.embedding, ["embedding"]),
    "adapter": (tables.adapter, ["adapter"]),
    "cells": (tables.cells, ["cells"]),
    "ranks": (tables.ranks, ["ranks"]),
    "context": (tables.context, ["context"]),
    "split": (tables.split, ["split"]),
    "options": (tables.options, ["options"]),
    "growth": (tables.growth, ["growth"]),
    "serving": (tables.serving, ["serving"]),
}


def measured_on(parts: Sequence[str], machines: Mapping[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for part in parts:
        groups.setdefault(machines[part], []).append(part)
    if len(groups) == 1:
        return f"Measured on {machines[parts[0]]}."
    return " ".join(f"Measured on {name}: {', '.join(own)}." for name, own in groups.items())


def write(results: dict, docs: Path = DOCS) -> str:
    """Returns the tables, also those for which the page has no marker."""
    machines = results["machines"]
    texts = {
        marker: f"{measured_on(parts, machines)}\n\n{table(results)}\n"
        for marker, (table, parts) in TABLES.items()
        if machines.keys() >= set(parts)
    }
    page = docs / "performance.md"
    page.write_text(
        MARKED.sub(
            lambda found: found[1] + texts.get(found[2], found[3]) + found[4], page.read_text()
        )
    )
    if "peers" in texts:
        chart.draw(results, docs / "performance.png")
    return "\n".join(f"{marker}: {text}" for marker, text in texts.items())
