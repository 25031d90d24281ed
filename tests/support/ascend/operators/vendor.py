"""Puts a formula behind the wheel's schema and shape function."""

import inspect
from functools import partial
from itertools import zip_longest

import torch

from tests.support.ascend.launching import launch, mapped, tensors_in
from tests.support.ascend.state import NZ, npu_state, require

HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32
# Schemas take types as numbers.
TYPES = {1: torch.int8, 5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}
_formulas = []


def vendor(name, on_310p=False, dense=(), tiled=(), on_host=(), writes=()):
    """The formula's parameters are the schema's. Any others must be left at their defaults.

    Only the arguments in `tiled` may be NZ, and those in `dense` must be contiguous.
    """

    def keep(formula):
        _formulas.append((name, formula, on_310p, dense, tiled, on_host, writes))
        return formula

    return keep


def _shapes(value):
    return [(tuple(each.shape), each.dtype) for each in tensors_in(value)]


def _run(op, formula, on_310p, dense, tiled, on_host, writes, *args, **kwargs):
    name, schema = op.overloadpacket.__name__, op._schema.arguments
    require(on_310p or not npu_state.is_310p, f"a 310P has no {name}")
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    known = inspect.signature(formula).parameters
    others = {key for key in given if key not in known and given[key] != defaults.get(key)}
    require(not others or "_" in known, f"{others} of {name} are not emulated")
    arguments = {key: value for key, value in (defaults | given).items() if key in known}
    for key, value in arguments.items():
        for each in tensors_in(value):
            require(each.is_cpu == (key in on_host), f"{key} of {name} is on the wrong device")
            require(key not in dense or each.is_contiguous(), f"{key} of {name} is not contiguous")
            is_tiled = not each.is_cpu and each.untyped_storage().allocation.format == NZ
            require(key in tiled or not is_tiled, f"{key} of {name} must be ND")

    written = tensors_in([arguments[key] for key in writes])
    shapes = _shapes([arguments.get("query"), written])
    result = launch(name, lambda own: formula(**own), arguments, written, shapes)
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
        blanks = mapped(partial(torch.empty_like, device="meta"), (args, kwargs))
        expected, seen = _shapes(op(*blanks[0], **blanks[1])), _shapes(result)
        # For a result that was not asked for, any will do.
        agree = (a == b or (b and b[0] == (0,)) for a, b in zip_longest(expected, seen))
        require(all(agree), f"{name} gave {seen}, but its shape function says {expected}")
    return tuple(arguments["out"]) if op._overloadname == "out" else result


def register(libraries):
    for name, *rest in _formulas:
        namespace, _, own = name.rpartition("::")
        packet, _, overload = own.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace or "npu"), packet), overload or "default")
        libraries[namespace or "npu"].impl(own, partial(_run, op, *rest), "PrivateUse1")


def nothing(dtype=torch.float32):
    """For a result that was not asked for."""
    return torch.empty(0, dtype=dtype)


def to_int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)
