"""Imports the real torch_npu against stub CANN libraries, and dumps its interface as JSON."""

import inspect
import json
import os
import sys
from pathlib import Path

import torch
import torch_npu


def parameters(function):
    """Return a callable's parameter names, or None if it has no signature."""
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return None


def members(owner, prefix):
    """Yield the name and parameters of each member of `owner`, and of its classes' methods."""
    for name in dir(owner):
        member = getattr(owner, name, None)
        yield f"{prefix}{name}", parameters(member)
        if inspect.isclass(member) and member.__module__.startswith("torch_npu"):
            for method in dir(member):
                yield f"{prefix}{name}.{method}", parameters(getattr(member, method, None))


schemas = map(str, torch._C._jit_get_all_schemas())
survey = {
    "version": torch_npu.__version__,
    "schemas": [schema for schema in schemas if schema.startswith(("npu::", "atb::"))],
    "members": dict(
        [
            *members(torch_npu, ""),
            *members(torch_npu.npu, "npu."),
            *members(torch_npu.utils, "utils."),
        ]
    ),
    "types": {
        name: value
        for name in dir(torch_npu)
        if type(value := getattr(torch_npu, name)) is int and not name.startswith("_")
    },
    "aten": [
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "PrivateUse1")
    ],
}
Path(sys.argv[1]).write_text(json.dumps(survey))
# Skip torch_npu's exit handlers, which would call into CANN.
os._exit(0)
