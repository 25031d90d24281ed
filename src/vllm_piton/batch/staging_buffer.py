"""Fixed-address input tensors with a host copy that plain Python can write, and their upload."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from types import MappingProxyType
from typing import Any

import torch

from vllm_piton.devices.interface.copies import DeviceCopies

_DTYPES = MappingProxyType({"i": torch.int32, "q": torch.int64, "f": torch.float32})
# What a device's allocator would align a tensor to.
_ALIGNMENT = 512


class StagingBuffer:
    """A 1-D `tensor` that Python fills without calling torch or numpy.

    A forward pass streams the weights through the CPU's caches and evicts everything else. Each
    torch or numpy call then takes tens of microseconds. A `tensor` that is not on the host gets its
    values from a `StagingGroup`.
    """

    def __init__(self, typecode: str, size: int, device: torch.device | None = None) -> None:
        """Allocate `size` zeros. `typecode` is "i" (int32), "q" (int64) or "f" (float32)."""
        self._typecode = typecode
        self._memory = memoryview(array(typecode, bytes(size * _DTYPES[typecode].itemsize)))
        self.tensor = torch.frombuffer(self._memory, dtype=_DTYPES[typecode]).to(device)
        # Where the last write ended, in elements.
        self.end = 0

    def write(self, values: Iterable[Any], offset: int = 0) -> None:
        """Write `values` into the host copy from element `offset`. A step's writes must ascend."""
        packed: Any = array(self._typecode, values)
        self.end = end = offset + len(packed)
        self._memory[offset:end] = packed

    def write_rows(self, rows: Iterable[Sequence[Any]], stride: int) -> None:
        """Write each row `stride` elements after the last. What lies between them stays."""
        memory, typecode, start, end = self._memory, self._typecode, 0, self.end
        for row in rows:
            end = start + len(row)
            memory[start:end] = array(typecode, row)
            start += stride
        self.end = end

    def move_to(self, host: memoryview, device: torch.Tensor) -> None:
        """Use these bytes for the host copy and for `tensor`. Earlier views of it are stale."""
        self._memory = host.cast(self._typecode)  # type: ignore[call-overload]
        self.tensor = device.view(self.tensor.dtype)


# What a forward pass reads that changes between steps.
StepInput = StagingBuffer | torch.Tensor


class StagingGroup:
    """Moves the buffers of one forward pass side by side, so that one copy uploads them all."""

    def __init__(self, inputs: Iterable[StepInput], copies: DeviceCopies) -> None:
        buffers = (x for x in inputs if isinstance(x, StagingBuffer) and not x.tensor.is_cpu)
        # The largest, a block table, comes last: most of it is unused, and need not be copied.
        self._buffers = sorted(dict.fromkeys(buffers), key=lambda buffer: buffer.tensor.nbytes)
        sizes = [buffer.tensor.nbytes for buffer in self._buffers]
        *starts, size = accumulate((n + -n % _ALIGNMENT for n in sizes), initial=0)
        self._ranges = [range(start, start + n) for start, n in zip(starts, sizes, strict=True)]
        self._host = torch.zeros(size, dtype=torch.uint8)
        parts, self._upload = copies.allocate_inputs(self._ranges)
        for buffer, place, part in zip(self._buffers, self._ranges, parts, strict=True):
            buffer.move_to(self._host.numpy().data[place.start : place.stop], part)

    def upload(self) -> None:
        """Copy all that has been written to the device."""
        if self._buffers:
            last = self._buffers[-1]
            self._upload(self._host[: self._ranges[-1].start + last.end * last.tensor.itemsize])
