"""Turns settings into JSON that is the same in every process, for the names of what is cached."""

from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any


def canonical(value: Any, ignored: frozenset[str] = frozenset()) -> Any:
    """Return a setting as JSON values, without any path and without the `ignored` keys."""
    if isinstance(value, Mapping):
        return {str(k): canonical(v, ignored) for k, v in value.items() if k not in ignored}
    if isinstance(value, list | tuple):
        return [canonical(item, ignored) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, PurePath):
        return None
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, Enum) or not hasattr(value, "__dict__"):
        return str(value)
    return canonical(value.to_dict() if hasattr(value, "to_dict") else vars(value), ignored)
