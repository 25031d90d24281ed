"""The CPU's `DeviceCopies`. Its memory is the host's, so nothing is copied."""

from collections.abc import Callable, Sequence

from torch import Tensor

from vllm_piton.devices.interface.copies import InputMemory


class CpuCopies:
    """Hands each tensor on as it is."""

    is_asynchronous = False

    def allocate_inputs(self, ranges: Sequence[range]) -> InputMemory:
        assert not ranges, "the kernels read the host's buffers"
        return InputMemory([], lambda _: None)

    def upload(self, *tensors: Tensor) -> Sequence[Tensor]:
        return tensors

    def download(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        return lambda: tensors
