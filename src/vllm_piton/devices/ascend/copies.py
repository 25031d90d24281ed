"""The NPU's `DeviceCopies`: asynchronous copies through pinned host memory.

Each copy takes new pinned memory. torch's caching allocator hands that out again only once the NPU
has finished with it, so the host never overwrites what a copy has yet to read.
"""

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from vllm_piton.devices.ascend.per_step import PerStep
from vllm_piton.devices.ascend.timeline import Timeline
from vllm_piton.devices.interface.copies import InputMemory

# The vendor's kernels read memory in blocks of this many bytes.
_ALIGNMENT = 32


def pinned_like(tensor: Tensor) -> Tensor:
    """Return uninitialized pinned host memory with the tensor's shape and dtype."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


def pack_pinned(tensors: Sequence[Tensor]) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    """Copy host tensors into one pinned buffer. Return it, and what finds them in a copy of it."""
    *starts, size = accumulate((x.nbytes + -x.nbytes % _ALIGNMENT for x in tensors), initial=0)
    layout = [(at, x.nbytes, x.dtype, x.shape) for at, x in zip(starts, tensors, strict=True)]

    def views(memory: Tensor) -> list[Tensor]:
        return [memory[at : at + n].view(dtype).view(shape) for at, n, dtype, shape in layout]

    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    for view, tensor in zip(views(pinned), tensors, strict=True):
        view.copy_(tensor)
    return pinned, views


class AscendCopies:
    """Copies on the current stream of one NPU."""

    is_asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.timeline, self.per_step = Timeline(), PerStep()

    def allocate_inputs(self, ranges: Sequence[range]) -> InputMemory:
        memory = torch.zeros(
            ranges[-1].stop if ranges else 0, dtype=torch.uint8, device=self._device
        )
        parts = [torch.from_dlpack(memory[part.start : part.stop]) for part in ranges]
        self.per_step.add_inputs(parts)

        def upload(host: Tensor) -> None:
            self.per_step.clear()
            # torch would wake its thread pool for this small copy.
            pinned = pinned_like(host)
            ctypes.memmove(pinned.data_ptr(), host.data_ptr(), host.nbytes)
            memory[: host.nbytes].copy_(pinned, non_blocking=True)

        return InputMemory(parts, upload)

    def upload(self, *tensors: Tensor) -> Sequence[Tensor]:
        pinned, views = pack_pinned(tensors)
        return views(pinned.to(self._device, non_blocking=True))

    def download(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        copies = [pinned_like(x).copy_(x.contiguous(), non_blocking=True) for x in tensors]
        fence = self.timeline.add_fence()

        def result() -> Sequence[Tensor]:
            fence.wait()
            return copies

        return result
