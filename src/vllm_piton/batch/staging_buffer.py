from array import array
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

import torch

_TYPES = MappingProxyType({"i": torch.int32, "q": torch.int64, "f": torch.float32})


class StagingBuffer:
    """A tensor that Python fills without calling torch or numpy.

    A step's weights push all else out of the caches, and from cold each such call takes tens of
    microseconds.
    """

    def __init__(self, typecode: str, size: int, device: torch.device | None = None) -> None:
        self._typecode = typecode
        self._memory = memoryview(array(typecode, bytes(size * _TYPES[typecode].itemsize)))
        self._host = torch.frombuffer(self._memory, dtype=_TYPES[typecode])
        self.tensor = self._host.to(device)

    def write(self, values: Iterable[Any], offset: int = 0) -> None:
        given: Any = array(self._typecode, values)
        self._memory[offset : offset + len(given)] = given

    def copy_to_device(self, count: int) -> None:
        """Brings that many values to the tensor, if it is not on the host."""
        if self.tensor is not self._host:
            self.tensor[:count].copy_(self._host[:count])
