"""Tracks the sizes and values that a forward pass reads in Python, which a trace cannot see."""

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
    """Return the tensors whose values this call reads without passing the dispatcher."""
    if func in _EXPORTS:
        return args[:1]
    if func in (torch.tensor_split, _Tensor.tensor_split):
        return tensors_in((args[1:], kwargs))
    if func in (torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor):
        return tensors_in([arg for arg in args if isinstance(arg, list | tuple)])
    return []


class WatchedShape(tuple[int, ...]):
    """Stands in for torch.Size, whose `numel` would turn `WatchedSize`s into plain integers."""

    def numel(self) -> int:
        """Return the product of the sizes: a `WatchedSize`, like a SymInt, if any of them is."""
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return WatchedShape(part) if isinstance(index, slice) else part

    def __add__(self, other: Any) -> "WatchedShape":
        return WatchedShape((*self, *other))


class WatchedSize(int):
    """An integer size that also holds, in `values`, what it would be at every token count.

    Whenever Python acts on the size, as in a comparison, the token counts at which the outcome
    would differ are cleared in `same_path`.
    """

    now: int
    values: np.ndarray
    same_path: np.ndarray

    def __new__(cls, value: int, values: np.ndarray, same_path: np.ndarray) -> "WatchedSize":
        size = super().__new__(cls, value)
        size.now, size.values, size.same_path = value, values, same_path
        return size

    def escape(self) -> int:
        """Return the plain integer, and limit the graph to token counts with the same value."""
        self.same_path &= self.values == self.now
        return self.now

    def combine(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        """Apply the binary operator `function` to this size and `other`, at every token count."""
        if not isinstance(other, Real):
            return NotImplemented
        result = function(self.now, getattr(other, "now", other))
        with np.errstate(all="ignore"):
            values = function(self.values, getattr(other, "values", other))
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
    """Define the operator method `name` of `WatchedSize`."""
    function = getattr(operator, f"__{name}__")
    step = (lambda left, right: function(right, left)) if reflected else function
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
    """Finds the token counts that take the same Python path as a pass over `num_tokens`.

    `num_tokens` is a prime that divides no fixed size.
    """

    def __init__(self, num_tokens: int, capacity: int, recorder: Recorder) -> None:
        super().__init__()
        self._num_tokens, self._recorder = num_tokens, recorder
        self._token_counts = np.arange(1, capacity + 1)
        # Entry i is for i + 1 tokens.
        self.same_path = np.ones(capacity, bool)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for leaf in leaves((args, kwargs)):
            for size in (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,):
                if isinstance(size, WatchedSize):
                    # The graph will record this size as a constant, or as a multiple of the token
                    # count.
                    recorded = getattr(self._watched(size.now), "values", size.now)
                    self.same_path &= size.values == recorded
        for tensor in _exported(func, args, kwargs):
            self._recorder.inspect(tensor)

        result = func(*args, **(kwargs or {}))
        if func not in _SIZES or not self._recorder.may_depend_on_num_tokens(args[0]):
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
        if size == 0 or size % self._num_tokens:
            return size
        return WatchedSize(size, self._token_counts * (size // self._num_tokens), self.same_path)
