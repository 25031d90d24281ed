"""Defines Piton's torch.library operators, and routes each call to the engine's kernel."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from vllm_piton.ops.weight import PackedWeight, flat_schema, flatten_args, rebuild_args

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A device's kernels, by operator name.
Kernels = Mapping[str, Callable[..., Any]]

# torch keeps one implementation of an operator for the whole process, but each engine has kernels
# of its own. They reach the operators through the context of the step that is running.
_kernels: ContextVar[Kernels | None] = ContextVar("piton_kernels", default=None)
_library = torch.library.Library("piton", "DEF")


@contextmanager
def use_kernels(kernels: Kernels) -> Iterator[None]:
    """Run operators on `kernels` within the block. An operator without one runs its reference."""
    token = _kernels.set(kernels)
    try:
        yield
    finally:
        _kernels.reset(token)


def current_kernels() -> Kernels:
    """Return the kernels of the innermost `use_kernels` block, or none outside any."""
    return _kernels.get() or {}


class Operator(Generic[Arguments, Result]):
    """The operator `torch.ops.piton.<name>`, with the signature and the meaning of its reference.

    `shape` takes the same arguments, and returns uninitialized results. The reference of a
    `composed` operator only calls other operators, and a graph holds those calls unless the device
    has a kernel for the whole.
    """

    def __init__(
        self,
        reference: Callable[Arguments, Result],
        shape: Callable[..., Any],
        mutates: Sequence[str],
        composed: bool,
    ) -> None:
        self.name = reference.__name__
        self.reference = reference
        self._signature = inspect.signature(reference)
        parameters = self._signature.parameters.values()
        self._has_weights = any(x.annotation is PackedWeight for x in parameters)
        self.shape = shape
        self.composed = composed
        _library.define(self.name + flat_schema(reference, mutates))
        _library.impl(self.name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"piton::{self.name}", self._run_fake, lib=_library)
        self.overload = getattr(torch.ops.piton, self.name).default

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self.composed and self.name not in current_kernels():
            return self.reference(*args, **kwargs)
        ordered = self._signature.bind(*args, **kwargs).args if kwargs else args
        flat = flatten_args(self.overload, ordered) if self._has_weights else ordered
        return self.overload(*flat)

    def undispatched(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Run the kernel without torch's dispatcher, for a call that no graph will capture.

        That saves a step tens of microseconds. A profile still shows the operator.
        """
        if kwargs or torch.autograd.profiler._is_profiler_enabled:
            return self(*args, **kwargs)
        return current_kernels().get(self.name, self.reference)(*args)

    def _run(self, *flat: Any) -> Any:
        args = rebuild_args(self.overload, flat) if self._has_weights else flat
        return current_kernels().get(self.name, self.reference)(*args)

    def _run_fake(self, *flat: Any) -> Any:
        return self.shape(*rebuild_args(self.overload, flat))


def _no_result(*_: object) -> None:
    return None


def like_first(x: torch.Tensor, *_: object) -> torch.Tensor:
    """Return a contiguous, uninitialized tensor like `x`. Most operators have this shape."""
    return x.new_empty(x.shape)


def operator(
    shape: Callable[..., Any] = _no_result,
    mutates: Sequence[str] = (),
    composed: bool = False,
) -> Callable[[Callable[Arguments, Result]], Operator[Arguments, Result]]:
    """Return a decorator that registers a plain torch function as `torch.ops.piton.<name>`.

    That function is the operator's reference. `shape` is its fake implementation: it takes the same
    arguments, and returns uninitialized results. `mutates` names the arguments that are written in
    place. A `composed` function only calls other operators, and is inlined unless the device has a
    kernel for it.
    """
    return lambda reference: Operator(reference, shape, mutates, composed)
