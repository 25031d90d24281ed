"""Records the vendor's operators that a check calls, so that a failure can name them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from vllm_piton.graph.ir import leaves

# How torch prints an operator: its namespace, its name, and perhaps an overload.
_OPERATOR = re.compile(r"(\w+)\.(\w+)")


@dataclass(eq=False)
class Call:
    """One run of a Piton operator or of a graph on the device."""

    title: str
    # The operators that it has called, other than torch's and Piton's own, in order.
    vendor_operators: list[str] = field(default_factory=list)
    # The reference's arguments and results. A wrong result is traced to its call by these.
    references: Any = ()
    is_done: bool = False

    def __str__(self) -> str:
        names = ", ".join(dict.fromkeys(self.vendor_operators))
        return f"{self.title}, by {names}" if names else self.title

    def has(self, reference: Tensor) -> bool:
        """Whether `reference` is, or is a view of, an argument or a result of this call."""
        tensors = (x for x in leaves(self.references) if isinstance(x, Tensor))
        return any(x.untyped_storage() is reference.untyped_storage() for x in tensors)


def signature(name: str, args: Sequence[Any]) -> str:
    """Return a call's name with the dtype and the shape of its first tensor."""
    first = next(x for x in args if isinstance(x, Tensor))
    return f"{name} on {str(first.dtype).removeprefix('torch.')} {list(first.shape)}"


class Recording(TorchFunctionMode):
    """Within the block, appends the name of each vendor operator to `names` before it runs."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        match = _OPERATOR.match(str(func))
        if match and match[1] == "piton":
            # torch turns a mode off within a call, but the kernel's own calls are the ones to see.
            with self:
                return redispatch_function(func, types, args, kwargs or {})
        if match and match[1] not in ("aten", "c10d", "profiler"):
            self._names.append(match[2])
        return func(*args, **(kwargs or {}))
