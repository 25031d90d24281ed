"""Sees what a forward pass learns in Python, which no trace of its operators would show."""

import math
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from vllm_piton.graph.ir import leaves
from vllm_piton.graph.trace import Recorder, tensors_in

_Tensor: Any = torch.Tensor
_SIZES = (
    *(_Tensor.shape.__get__, _Tensor.nbytes.__get__, _Tensor.size, _Tensor.stride),
    *(_Tensor.numel, _Tensor.nelement, torch.numel, _Tensor.__len__),
)
# These read a tensor's values without passing the dispatcher.
_EXPORTS = (
    *(_Tensor.tolist, _Tensor.numpy, _Tensor.__array__, _Tensor.__dlpack__),
    *(_Tensor.data_ptr, _Tensor.__repr__, _Tensor.__format__),
)


def _exported(func: Any, args: Any, kwargs: dict[str, Any] | None) -> list[torch.Tensor]:
    if func in _EXPORTS:
        return args[:1]
    if func in (torch.tensor_split, _Tensor.tensor_split):
        return tensors_in((args[1:], kwargs))
    if func in (torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor):
        return tensors_in([each for each in args if isinstance(each, list | tuple)])
    return []


class WatchedShape(tuple[int, ...]):
    """Stands in for torch.Size, whose `numel` would lose sight of the sizes."""

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return WatchedShape(part) if isinstance(index, slice) else part

    def __add__(self, other: Any) -> "WatchedShape":
        return WatchedShape((*self, *other))


class WatchedSize(int):
    """A size that knows what it would be at every row count.

    Each use that Python acts on clears, in `same_path`, the row counts for which it would have
    come out differently.
    """

    now: int
    values: np.ndarray
    same_path: np.ndarray

    def __new__(cls, value: int, values: np.ndarray, same_path: np.ndarray) -> "WatchedSize":
        size = super().__new__(cls, value)
        size.now, size.values, size.same_path = value, values, same_path
        return size

    def escape(self) -> int:
        """The plain number, for a use that cannot be followed."""
        self.same_path &= self.values == self.now
        return self.now

    def combine(self, how: Callable[[Any, Any], Any], other: Any) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        result = how(self.now, getattr(other, "now", other))
        with np.errstate(all="ignore"):
            values = how(self.values, getattr(other, "values", other))
        if type(result) is int:
            return WatchedSize(result, values, self.same_path)
        self.same_path &= values == result
        return result

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        return self.escape()

    def __float__(self) -> float:
        return float(self.escape())

    def __hash__(self) -> int:
        return hash(self.escape())

    def bit_length(self) -> int:
        return self.escape().bit_length()

    def __neg__(self) -> int:
        return self * -1

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other


def _follow(name: str, reflected: bool) -> None:
    how = getattr(operator, f"__{name}__")
    step = (lambda left, right: how(right, left)) if reflected else how
    method = f"__r{name}__" if reflected else f"__{name}__"
    setattr(WatchedSize, method, lambda size, other: size.combine(step, other))


for _name in ("lt", "le", "eq", "ne", "ge", "gt"):
    _follow(_name, reflected=False)
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    _follow(_name, reflected=False)
    _follow(_name, reflected=True)


class Watcher(TorchFunctionMode):
    """For a pass over `rows` rows, where that is a prime which divides no other size."""

    def __init__(self, rows: int, capacity: int, recorder: Recorder) -> None:
        super().__init__()
        self._rows, self._recorder = rows, recorder
        self._counts = np.arange(1, capacity + 1)
        # Entry i is for i + 1 rows.
        self.same_path = np.ones(capacity, bool)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for leaf in leaves((args, kwargs)):
            for size in (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,):
                if isinstance(size, WatchedSize):
                    # The plan will take it for a constant, or for a multiple of the row count.
                    planned = getattr(self._watched(size.now), "values", size.now)
                    self.same_path &= size.values == planned
        for tensor in _exported(func, args, kwargs):
            self._recorder.inspect(tensor)

        result = func(*args, **(kwargs or {}))
        if func not in _SIZES or not self._recorder.may_count_rows(args[0]):
            return result
        if func is _Tensor.__len__:
            # `len` makes a plain int of whatever it is given.
            return int(self._watched(result))
        return (
            WatchedShape(map(self._watched, result))
            if isinstance(result, tuple)
            else self._watched(result)
        )

    def _watched(self, size: int) -> int:
        if size == 0 or size % self._rows:
            return size
        return WatchedSize(size, self._counts * (size // self._rows), self.same_path)
