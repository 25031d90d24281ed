"""Write the tables of docs/reference/features.md: `python -m tests.pairwise.matrix`."""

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
    """Return the compatibility matrix. A number in it is a line of the table of conflicts."""
    titles = {
        (x, name): choice.title for x in AXES for name, choice in AXES[x].items() if choice.title
    }
    reasons = {}
    for (first, second), case in refused().items():
        reasons[first, second] = reasons[second, first] = 1 + CONFLICTS.index(conflicts_in(case)[0])
    families = [key for key in titles if key[0] == "family"]
    others = [key for key in titles if key not in families]
    rows = (
        [
            titles[choice],
            *(reasons.get((choice, family), "✓") for family in families),
            ", ".join(
                f"{titles[x]} ({reasons[choice, x]})" for x in others if (choice, x) in reasons
            ),
        ]
        for choice in others
    )
    return _table(["", *map(titles.get, families), "Does not combine with"], rows)


def _conflicts():
    rows = (
        (number, conflict.feature.name, conflict.other.name, conflict.kind.value, conflict.reason)
        for number, conflict in enumerate(CONFLICTS, 1)
    )
    return _table(["", "Feature", "With", "Kind", "Reason"], rows)


def page():
    tables = {
        "matrix": _matrix(),
        "conflicts": _conflicts(),
        "unbuilt": _table(["Feature", "Way out"], (entry[:2] for entry in UNSUPPORTED)),
    }
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: match[1] + tables[match[2]] + match[3], PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
