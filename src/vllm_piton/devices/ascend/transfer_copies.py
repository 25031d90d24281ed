"""The copies of KV transfer on Ascend: through pinned memory, on a side stream in each direction.

Only the step thread launches them, and it never waits for one. They never touch the KV cache, only
tensors that the main stream gathers from it or scatters to it. So the main stream alone orders a
transfer against the steps, and a block may be reused as soon as its gather is launched.
"""

from collections.abc import Callable, Sequence

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.copies import pack_pinned, pinned_like
from vllm_piton.devices.interface.kv_transfer import PendingRead, PendingWrite, StagedWrite


class TransferCopies:
    """The side streams of the calling thread's NPU."""

    def __init__(self) -> None:
        self._device = torch.device("npu", torch_npu.npu.current_device())
        # A download waits for the main stream, and an upload must not queue behind that.
        self._download_stream, self._upload_stream = torch_npu.npu.Stream(), torch_npu.npu.Stream()

    def attach_thread(self) -> None:
        """Make this NPU the calling thread's. Otherwise torch-npu would open NPU 0 for it."""
        torch_npu.npu.set_device(self._device)

    def download(self, tensors: Sequence[Tensor]) -> PendingRead:
        """Start copying results of the main stream to the host. Nothing may write them again."""
        tensors, stream = [x.contiguous() for x in tensors], self._download_stream
        copied = torch_npu.npu.Event()
        stream.wait_stream(torch_npu.npu.current_stream())
        with torch_npu.npu.stream(stream):
            copies = [pinned_like(x).copy_(x, non_blocking=True) for x in tensors]
            copied.record()
        for tensor in tensors:
            tensor.record_stream(stream)

        def result() -> Sequence[Tensor]:
            copied.synchronize()
            return copies

        return result

    def stage(
        self, tensors: Sequence[Tensor], write: Callable[[list[Tensor]], None]
    ) -> StagedWrite:
        """Pack host `tensors` into pinned memory, without a launch.

        The result uploads them in one copy, and calls `write` with them on the main stream.
        """
        pinned, views = pack_pinned(tensors)

        def launch() -> PendingWrite:
            main, copied = torch_npu.npu.current_stream(), torch_npu.npu.Event()
            # Memory from the side stream's own pool is free at once, whatever the main one runs.
            with torch_npu.npu.stream(self._upload_stream):
                memory = pinned.to(self._device, non_blocking=True)
                copied.record()
            main.wait_event(copied)
            memory.record_stream(main)
            write(views(memory))
            return copied.synchronize

        return launch
