"""argparse types for numbers within bounds."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress


def number(kind: type, name: str, least: float, most: float = math.inf) -> Callable[[str], float]:
    """Return a parser of a finite `kind` from `least` to `most`. Its errors ask for `name`."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= (value := kind(text)) < most + 1:
                return value
        raise argparse.ArgumentTypeError(f"not {name}: {text!r}")

    return parse


positive = number(int, "a positive number", 1)
