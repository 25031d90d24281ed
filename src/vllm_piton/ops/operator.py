"""What an operator is, and how a call finds its kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# By operator name.
Kernels = Mapping[str, Callable[..., Any]]

# torch keeps one implementation of an operator for the whole process, but each engine has kernels
# of its own. They reach the operators through the context of the step that is running.
_kernels: ContextVar[Kernels | None] = ContextVar("piton_kernels", default=None)
_library = torch.library.Library("piton", "DEF")


@contextmanager
def use_kernels(kernels: Kernels) -> Iterator[None]:
    """Within the block, operators run these kernels. One that has none runs as its reference."""
    token = _kernels.set(kernels)
    try:
        yield
    finally:
        _kernels.reset(token)


def current_kernels() -> Kernels:
    return _kernels.get() or {}


class Operator(Generic[Arguments, Result]):
    """`torch.ops.piton.<name>`, with the signature and the meaning of its reference.

    `shape` takes the same arguments, and returns the results without their values. The reference
    of a `composed` one only calls other operators, and a plan holds those unless the device has a
    kernel for the whole.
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
        self.shape = shape
        self.composed = composed
        _library.define(self.name + torch.library.infer_schema(reference, mutates_args=mutates))
        _library.impl(self.name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"piton::{self.name}", shape, lib=_library)
        self.overload = getattr(torch.ops.piton, self.name).default

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self.composed and self.name not in (_kernels.get() or {}):
            return self.reference(*args, **kwargs)
        return self.overload(*args, **kwargs)

    def _run(self, *args: Any) -> Any:
        return (_kernels.get() or {}).get(self.name, self.reference)(*args)


def _no_result(*_: object) -> None:
    return None


def like_first(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


def operator(
    shape: Callable[..., Any] = _no_result,
    mutates: Sequence[str] = (),
    composed: bool = False,
) -> Callable[[Callable[Arguments, Result]], Operator[Arguments, Result]]:
    return lambda reference: Operator(reference, shape, mutates, composed)
