"""A fixed-address input tensor with a host staging copy that plain Python can write."""

from array import array
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

import torch

_DTYPES = MappingProxyType({"i": torch.int32, "q": torch.int64, "f": torch.float32})


class StagingBuffer:
    """A 1-D `tensor` that Python fills without calling torch or numpy.

    A forward pass streams the weights through the CPU's caches and evicts everything else. Each
    torch or numpy call then takes tens of microseconds.
    """

    def __init__(self, typecode: str, size: int, device: torch.device | None = None) -> None:
        """Allocate `size` zeros. `typecode` is "i" (int32), "q" (int64) or "f" (float32)."""
        self._typecode = typecode
        self._memory = memoryview(array(typecode, bytes(size * _DTYPES[typecode].itemsize)))
        self._host = torch.frombuffer(self._memory, dtype=_DTYPES[typecode])
        self.tensor = self._host.to(device)

    def write(self, values: Iterable[Any], offset: int = 0) -> None:
        """Write `values` into the host copy, starting at element `offset`."""
        packed: Any = array(self._typecode, values)
        self._memory[offset : offset + len(packed)] = packed

    def copy_to_device(self, count: int) -> None:
        """Copy the first `count` elements to `tensor`. Does nothing if `tensor` is on the host."""
        if self.tensor is not self._host:
            self.tensor[:count].copy_(self._host[:count])
