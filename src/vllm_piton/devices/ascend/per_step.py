"""Computes what all layers derive from a step's inputs once, such as indices and masks."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from vllm_piton.graph.ir import leaves

Result = TypeVar("Result")


class PerStep:
    """Remembers functions of the input buffers until the next step's inputs are uploaded."""

    def __init__(self) -> None:
        self._inputs: WeakSet[torch.UntypedStorage] = WeakSet()
        self._derived: set[torch.UntypedStorage] = set()
        self._results: dict[Hashable, Any] = {}

    def add_inputs(self, inputs: Iterable[Tensor]) -> None:
        """Name NPU tensors that change only together with a call of `clear`."""
        self._inputs.update(tensor.untyped_storage() for tensor in inputs)

    def clear(self) -> None:
        """Forget all results."""
        self._results.clear()
        self._derived.clear()

    def __call__(self, compute: Callable[..., Result], *args: Any) -> Result:
        """Return `compute(*args)`, which the caller must not write to.

        The result is remembered if there are NPU tensors among `args`, and all are inputs or
        remembered results. Host tensors beside those are taken for input buffers too.
        """
        are_inputs: list[bool] = []
        key = compute, self._key(args, are_inputs)
        if not (are_inputs and all(are_inputs)):
            return compute(*args)
        if key not in self._results:
            self._results[key] = result = compute(*args)
            self._derived.update(
                x.untyped_storage() for x in leaves(result) if isinstance(x, Tensor)
            )
        return self._results[key]

    def _key(self, value: Any, are_inputs: list[bool]) -> Hashable:
        if isinstance(value, tuple):
            return tuple(self._key(item, are_inputs) for item in value)
        if isinstance(value, slice):
            return value.start, value.stop
        if not isinstance(value, Tensor):
            return value
        if not value.is_cpu:
            storage = value.untyped_storage()
            are_inputs.append(storage in self._inputs or storage in self._derived)
        return value.data_ptr(), value.shape, value.stride()
