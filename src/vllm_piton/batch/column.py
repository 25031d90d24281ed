from array import array
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

import torch

_TYPES = MappingProxyType({"i": torch.int32, "q": torch.int64, "f": torch.float32})


class Column:
    """A tensor on the host that Python fills without calling torch or numpy.

    A step's weights push all else out of the caches, and from cold each such call takes tens of
    microseconds.
    """

    def __init__(self, typecode: str, size: int) -> None:
        self._typecode = typecode
        self._memory = memoryview(array(typecode, bytes(size * _TYPES[typecode].itemsize)))
        self.tensor = torch.frombuffer(self._memory, dtype=_TYPES[typecode])

    def write(self, values: Iterable[Any], at: int = 0) -> None:
        given: Any = array(self._typecode, values)
        self._memory[at : at + len(given)] = given
