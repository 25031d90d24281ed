"""Writes the tables of docs/reference/features.md: `python -m tests.pairwise.matrix`."""

import re
from pathlib import Path

from tests.pairwise.axes import AXES, conflicts_in
from tests.pairwise.design import refused
from vllm_piton.plugin.config.conflicts import CONFLICTS
from vllm_piton.plugin.config.unsupported import UNSUPPORTED

PAGE = Path(__file__).parents[2] / "docs/reference/features.md"


def _table(header, rows):
    lines = header, ["---"] * len(header), *rows
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _matrix():
    """Each choice with the ones that it cannot meet, by their rows in the table of reasons."""
    titles = {(x, name): own.title for x in AXES for name, own in AXES[x].items() if own.title}
    reasons = {}
    for (first, second), row in refused().items():
        reasons[first, second] = reasons[second, first] = 1 + CONFLICTS.index(conflicts_in(row)[0])
    families = [each for each in titles if each[0] == "family"]
    others = [each for each in titles if each not in families]
    rows = (
        [
            titles[own],
            *(reasons.get((own, family), "✓") for family in families),
            ", ".join(f"{titles[x]} ({reasons[own, x]})" for x in others if (own, x) in reasons),
        ]
        for own in others
    )
    return _table(["", *map(titles.get, families), "Nor with"], rows)


def _conflicts():
    rows = (
        (nth, each.feature.name, each.other.name, each.kind.value, each.reason)
        for nth, each in enumerate(CONFLICTS, 1)
    )
    return _table(["", "Feature", "With", "Ground", "Reason"], rows)


def page():
    tables = {
        "matrix": _matrix(),
        "conflicts": _conflicts(),
        "unbuilt": _table(["Feature", "Way out"], (each[:2] for each in UNSUPPORTED)),
    }
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda found: found[1] + tables[found[2]] + found[3], PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
