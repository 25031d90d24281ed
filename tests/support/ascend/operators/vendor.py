"""Registers an emulated operator behind the real wheel's schema and shape function."""

import inspect
from functools import partial
from itertools import zip_longest

import torch

from tests.support.ascend.launching import launch, mapped, tensors_in
from tests.support.ascend.state import NZ, npu_state, require

HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32
# The schemas pass dtypes as integers.
TYPES = {1: torch.int8, 3: torch.int32, 5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}
_formulas = []


def vendor(name, on_310p=False, dense=(), tiled=(), on_host=(), writes=()):
    """Decorate the formula that emulates the vendor operator `name`.

    Its parameters are named as in the schema, and schema arguments that it omits must be left at
    their defaults. Only arguments in `tiled` may be NZ, those in `dense` must be contiguous, those
    in `on_host` must be host tensors, and those in `writes` are mutated.
    """

    def keep(formula):
        _formulas.append((name, formula, on_310p, dense, tiled, on_host, writes))
        return formula

    return keep


def _shapes(value):
    return [(tuple(x.shape), x.dtype) for x in tensors_in(value)]


def _run(op, formula, on_310p, dense, tiled, on_host, writes, *args, **kwargs):
    name, schema = op.overloadpacket.__name__, op._schema.arguments
    require(on_310p or not npu_state.is_310p, f"a 310P has no {name}")
    defaults = {item.name: item.default_value for item in schema if item.has_default_value()}
    passed = dict(zip((item.name for item in schema), args, strict=False)) | kwargs
    known = inspect.signature(formula).parameters
    others = {key for key in passed if key not in known and passed[key] != defaults.get(key)}
    require(not others or "_" in known, f"{others} of {name} are not emulated")
    arguments = {key: value for key, value in (defaults | passed).items() if key in known}
    for key, value in arguments.items():
        for item in tensors_in(value):
            require(item.is_cpu == (key in on_host), f"{key} of {name} is on the wrong device")
            require(key not in dense or item.is_contiguous(), f"{key} of {name} is not contiguous")
            is_nz = not item.is_cpu and item.untyped_storage().allocation.format == NZ
            require(key in tiled or not is_nz, f"{key} of {name} must be ND")

    written = tensors_in([arguments[key] for key in writes])
    shapes = _shapes([arguments.get("query"), written])
    result = launch(name, lambda host_args: formula(**host_args), arguments, written, shapes)
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
        meta_args = mapped(partial(torch.empty_like, device="meta"), (args, kwargs))
        expected, seen = _shapes(op(*meta_args[0], **meta_args[1])), _shapes(result)
        # An output that was not requested may have any shape.
        agree = (a == b or (b and b[0] == (0,)) for a, b in zip_longest(expected, seen))
        require(all(agree), f"{name} gave {seen}, but its shape function says {expected}")
    return tuple(arguments["out"]) if op._overloadname == "out" else result


def register(libraries):
    """Register every decorated formula in `libraries`, a `torch.library.Library` per namespace."""
    for name, *rest in _formulas:
        namespace, _, op_name = name.rpartition("::")
        packet, _, overload = op_name.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace or "npu"), packet), overload or "default")
        libraries[namespace or "npu"].impl(op_name, partial(_run, op, *rest), "PrivateUse1")


def nothing(dtype=torch.float32):
    """Return the placeholder for an output that was not requested."""
    return torch.empty(0, dtype=dtype)


def to_int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)
