"""`TracedTensor`, which stands for a MindSpore tensor while graph capture runs a Cell.

Capture records torch's dispatcher, and would miss whatever MindSpore computes or Python reads from
a MindSpore tensor. So the Cell gets no such tensor then. A stand-in passes through Piton's layers,
and any use that a graph could not repeat raises, which leaves the Cell to run eagerly.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import mindspore
import torch

from vllm_piton.graph.ir import NotReplayableError

NEEDS_MINDSPORE = "needs a real MindSpore tensor"


def mindspore_dtype(dtype: torch.dtype) -> Any:
    """Return MindSpore's dtype of the same name."""
    return getattr(mindspore, str(dtype).removeprefix("torch."))


def _refuse(*_: object) -> NoReturn:
    raise NotReplayableError(NEEDS_MINDSPORE)


def _arithmetic(function: Callable[[Any, Any], torch.Tensor]) -> Callable[..., "TracedTensor"]:
    """Return an operator method for floats of one dtype, on which both frameworks agree."""

    def method(self: "TracedTensor", other: Any) -> "TracedTensor":
        if type(other) is TracedTensor and other.tensor.dtype == self.tensor.dtype:
            other = other.tensor
        elif type(other) not in (int, float):
            _refuse()
        if not self.tensor.is_floating_point():
            _refuse()
        return TracedTensor(function(self.tensor, other))

    return method


def _is_basic_index(index: Any) -> bool:
    return index is None or index is ... or type(index) in (int, slice)


class TracedTensor:
    """A torch `tensor` with the few members of a MindSpore tensor that a graph can repeat."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes. Capture sees what Python does with those that depend on the token count."""
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self.tensor.dim()

    @property
    def dtype(self) -> Any:
        """MindSpore's dtype."""
        return mindspore_dtype(self.tensor.dtype)

    def reshape(self, *shape: Any) -> "TracedTensor":
        """Return the same elements in `shape`."""
        return TracedTensor(self.tensor.reshape(*shape))

    def __getitem__(self, index: Any) -> "TracedTensor":
        if not all(map(_is_basic_index, index if type(index) is tuple else (index,))):
            _refuse()
        return TracedTensor(self.tensor[index])

    __add__ = __radd__ = _arithmetic(torch.add)
    __mul__ = __rmul__ = _arithmetic(torch.mul)
    __sub__ = _arithmetic(torch.sub)
    __truediv__ = _arithmetic(torch.div)

    # Python would answer these by itself, and otherwise than a MindSpore tensor does. `+=` would
    # leave other names of the tensor unchanged, and `isinstance` reads `__class__`.
    __bool__ = __iter__ = __eq__ = __ne__ = __getattr__ = _refuse
    __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse
    __class__ = property(_refuse)
