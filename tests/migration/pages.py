"""Write the tables of the two migration guides: `python -m tests.migration.pages`."""

import re
from collections import defaultdict
from pathlib import Path

from vllm_piton.migration import vllm_ascend, vllm_cpu
from vllm_piton.migration.entry import Outcome

_GUIDES = Path(__file__).parents[2] / "docs/guides"
PAGES = _GUIDES / "migration.md", _GUIDES / "migration-cpu.md"
_TABLES = {
    "settings": vllm_ascend.SETTINGS,
    "variables": vllm_ascend.VARIABLES,
    "connectors": vllm_ascend.CONNECTORS,
    "connector_settings": vllm_ascend.CONNECTOR_SETTINGS,
    "cpu_variables": vllm_cpu.VARIABLES,
}


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _table(entries):
    """Return one row for all entries that have the same outcome and text."""
    rows = defaultdict(list)
    for entry in sorted(entries, key=lambda x: list(Outcome).index(x.outcome)):
        rows[entry.outcome.value, entry.text[0].upper() + entry.text[1:]].append(entry.name)
    lines = (
        f"| {_names(names)} | {outcome} | {text} |\n" for (outcome, text), names in rows.items()
    )
    return "| Name | In Piton | Details |\n|---|---|---|\n" + "".join(lines)


def page(file):
    texts = {name: _table(entries) for name, entries in _TABLES.items()}
    texts["build_variables"] = _names(vllm_ascend.BUILD_VARIABLES) + "\n"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: match[1] + texts[match[2]] + match[3], file.read_text())


if __name__ == "__main__":
    for file in PAGES:
        file.write_text(page(file))
