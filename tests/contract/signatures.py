"""The signature of a name in the installed vLLM, as a list of words such as its parameters."""

import inspect
import re
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from importlib import import_module

ABSENT, VALUE = ["absent"], ["value"]
_SET_ON_INSTANCE = re.compile(r"\bself\.(\w+)(?:: [^=\n]+)? = |register_\w+\(\s*\"(\w+)\"")


def _is_from(obj, packages=("vllm",)):
    return str(getattr(obj, "__module__", "")).partition(".")[0] in packages


@cache
def members_of(cls, packages=("vllm",)):
    """Return the class and instance attributes that `cls` has from its bases in `packages`."""
    names = set()
    for base in (x for x in cls.__mro__ if _is_from(x, packages)):
        names |= {*vars(base), *vars(base).get("__annotations__", ())}
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            if method.__code__.co_filename.endswith(".py"):
                names |= set(map("".join, _SET_ON_INSTANCE.findall(inspect.getsource(method))))
    return {name for name in names if not name.startswith("__")}


def lookup(path):
    """Return the object at a dotted path: None for an instance attribute, or AttributeError."""
    obj, (_, *names) = import_module("vllm"), path.split(".")
    for name in names:
        if inspect.isclass(obj) and name in members_of(obj):
            obj = getattr(obj, name, None)
        elif inspect.ismodule(obj) and not hasattr(obj, name):
            try:
                obj = import_module(f"{obj.__name__}.{name}")
            except ImportError as error:
                raise AttributeError(error) from None
        else:
            obj = getattr(obj, name)
    return obj


def _parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": ":"}
    explicit = (x for x in parameters if x.name not in ("self", "cls"))
    return [
        marks.get(x.kind.name, "") + x.name + "=" * (x.default is not x.empty) for x in explicit
    ]


def signature_of(path):
    """Return `ABSENT`, `VALUE`, or "class" or "function" followed by the parameters."""
    try:
        obj = lookup(path)
    except AttributeError:
        return ABSENT
    if inspect.isclass(obj) and _is_from(obj) and not issubclass(obj, Enum):
        abstract = sorted(getattr(obj, "__abstractmethods__", ()))
        return [
            "class",
            *_parameters(obj if is_dataclass(obj) else obj.__init__),
            *(f"abstract:{x}" for x in abstract),
        ]
    # An operator of vLLM's IR has the signature of its native implementation.
    native = getattr(obj, "impls", {}).get("native") if "IrOp" in type(obj).__name__ else None
    obj = native.impl_fn if native else obj
    return ["function", *_parameters(obj)] if inspect.isroutine(obj) else VALUE
