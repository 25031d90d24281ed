"""Finds each operator's CPU kernel in the native module.

An operator's kernel is the `Launcher` method of the same name, which takes the operator's results
and then its arguments. A `Runtime` runs the call at once, and a `Program` records it for replay.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from vllm_piton import ops
from vllm_piton.devices.cpu._native import Launcher


def _native_method(operator: ops.Operator[..., Any]) -> Callable[..., None]:
    method = getattr(Launcher, operator.name)
    if operator not in (ops.bias_logits, ops.restrict_logits, ops.penalize, ops.sample):
        return method
    # These run eagerly at every step, and a tensor's own `__dlpack__` takes seven times as long.
    return lambda launcher, *tensors: method(launcher, *map(to_dlpack, tensors))


_METHODS = {op: _native_method(op) for op in ops.OPERATORS if hasattr(Launcher, op.name)}
LAUNCHES: Mapping[ops.Operator[..., Any], Callable[..., None]] = MappingProxyType(
    {op: method for op, method in _METHODS.items() if op not in ops.COLLECTIVES}
)
# A collective's method takes the group's shared-memory `Link` before the results.
COLLECTIVE_LAUNCHES: Mapping[ops.Operator[..., Any], Callable[..., None]] = MappingProxyType(
    {op: method for op, method in _METHODS.items() if op in ops.COLLECTIVES}
)


def run(launch: Callable[..., None], operator: ops.Operator[..., Any], *args: Any) -> Any:
    """Allocate the operator's results, have `launch` fill them, and return them."""
    result = operator.shape(*args)
    results = (result,) if isinstance(result, torch.Tensor) else result or ()
    launch(*results, *args)
    return result


def eager_kernels(launcher: Launcher) -> ops.Kernels:
    """Return the kernels of all operators but the collectives, for `ops.use_kernels`."""
    return {op.name: partial(run, partial(method, launcher), op) for op, method in LAUNCHES.items()}
