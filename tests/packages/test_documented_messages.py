"""Every message that docs/guides/troubleshooting.md quotes is still in Piton's source.

The page quotes messages in `text` blocks, with an empty line between two messages and `...` for a
part that varies.
"""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guides/troubleshooting.md").read_text()
QUOTES = [
    quote.strip()
    for block in re.findall(r"^```text\n(.*?)^```", PAGE, re.S | re.M)
    for quote in block.split("\n\n")
]


@cache
def source_strings():
    """Return the source's strings other than docstrings, with `{}` for an f-string's fields."""
    strings = []
    for file in (ROOT / "src").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                parts = (x.value if isinstance(x, ast.Constant) else "{}" for x in node.values)
                strings.append("".join(parts))
            elif isinstance(node, ast.Constant) and node not in docstrings:
                strings.append(str(node.value))
    return strings


def is_in_source(quote):
    """Return whether one string of the source has all the fixed parts of the quote, in order."""
    pattern = re.compile(".*".join(map(re.escape, quote.split("..."))).removeprefix(".*"))
    return any(map(pattern.search, source_strings()))


@pytest.mark.parametrize("quote", QUOTES, ids=lambda quote: quote.strip(". ")[:40])
def test_a_quoted_message_is_in_the_source(quote):
    assert is_in_source(quote)


def test_a_reworded_or_reordered_message_is_not_found():
    assert is_in_source("There is no model at ...: .... Name a folder")
    assert not is_in_source("There is no checkpoint at ...")
    assert not is_in_source("Name a folder ... There is no model at")
    assert QUOTES
