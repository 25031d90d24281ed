"""The form that a name has in the installed vLLM: a list of words, such as its parameters."""

import inspect
import re
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from importlib import import_module

ABSENT, VALUE = ["absent"], ["value"]
_SET_ON_INSTANCE = re.compile(r"\bself\.(\w+)(?:: [^=\n]+)? = |register_\w+\(\s*\"(\w+)\"")


def _is_vllms(thing):
    return str(getattr(thing, "__module__", "")).startswith("vllm.")


@cache
def members_of(kind):
    """Also those that only its instances have, but none that it has from another package."""
    names = set()
    for own in filter(_is_vllms, kind.__mro__):
        names |= {*vars(own), *vars(own).get("__annotations__", ())}
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(own).values())):
            if method.__code__.co_filename.endswith(".py"):
                names |= set(map("".join, _SET_ON_INSTANCE.findall(inspect.getsource(method))))
    return {name for name in names if not name.startswith("__")}


def lookup(path):
    """Gives None for what only an instance has. Raises AttributeError."""
    thing, (_, *names) = import_module("vllm"), path.split(".")
    for name in names:
        if inspect.isclass(thing) and name in members_of(thing):
            thing = getattr(thing, name, None)
        elif inspect.ismodule(thing) and not hasattr(thing, name):
            try:
                thing = import_module(f"{thing.__name__}.{name}")
            except ImportError as error:
                raise AttributeError(error) from None
        else:
            thing = getattr(thing, name)
    return thing


def _parameters(function):
    try:
        given = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": ":"}
    own = (x for x in given if x.name not in ("self", "cls"))
    return [marks.get(x.kind.name, "") + x.name + "=" * (x.default is not x.empty) for x in own]


def form_of(path):
    try:
        thing = lookup(path)
    except AttributeError:
        return ABSENT
    if inspect.isclass(thing) and _is_vllms(thing) and not issubclass(thing, Enum):
        abstract = sorted(getattr(thing, "__abstractmethods__", ()))
        return [
            "class",
            *_parameters(thing if is_dataclass(thing) else thing.__init__),
            *(f"abstract:{x}" for x in abstract),
        ]
    # An operator of vLLM's IR has the signature of its native form.
    native = getattr(thing, "impls", {}).get("native") if "IrOp" in type(thing).__name__ else None
    thing = native.impl_fn if native else thing
    return ["function", *_parameters(thing)] if inspect.isroutine(thing) else VALUE
