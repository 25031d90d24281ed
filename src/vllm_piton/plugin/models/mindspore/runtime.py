"""Starts MindSpore in a worker, and passes tensors between MindSpore and torch by DLPack."""

import io
from contextlib import redirect_stderr, suppress
from functools import cache

import mindspore
import torch
from torch.utils import dlpack

from vllm_piton.errors import StartupError
from vllm_piton.graph.capture import is_capturing
from vllm_piton.graph.ir import NotReplayableError
from vllm_piton.plugin.models.mindspore.traced import TracedTensor


def to_mindspore(tensor: torch.Tensor) -> mindspore.Tensor:
    """Return a MindSpore tensor that shares a torch tensor's memory, or in capture a stand-in."""
    if is_capturing():
        return TracedTensor(tensor)
    # The two frameworks have separate streams.
    torch.get_device_module(tensor.device).synchronize()
    return mindspore.Tensor.from_dlpack(dlpack.to_dlpack(tensor))


def to_torch(tensor: mindspore.Tensor) -> torch.Tensor:
    """Return a torch tensor that shares a MindSpore tensor's memory, or that of a stand-in."""
    if is_capturing():
        if type(tensor) is not TracedTensor:
            raise NotReplayableError("uses a tensor that MindSpore has computed")
        return tensor.tensor
    return dlpack.from_dlpack(tensor.to_dlpack())


@cache
def start(target: str, device: torch.device, threads: int) -> None:
    """Set up MindSpore on `device`, once, and check that a tensor crosses to it and back.

    `target` is MindSpore's name for the kind of device, such as "CPU" or "Ascend".
    """
    try:
        mindspore.set_device(target, device.index)
        # Handing each operator to a queue of threads makes a step many times slower.
        mindspore.runtime.launch_blocking()
        # MindSpore refuses this once the process has run one of its operators.
        with suppress(RuntimeError):
            mindspore.device_context.cpu.op_tuning.threads_num(threads)
        one = to_mindspore(torch.ones(1, device=device))
        # In 2.10.0 the first operator to meet a Python number fails on a probe for NumPy 1.
        with redirect_stderr(io.StringIO()), suppress(SystemError):
            one * 2.0
        to_torch(one * 2.0)
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"MindSpore cannot share tensors with torch on its {target} back end: {cause} Install "
            "a build of it for this device, or leave out --model-impl."
        ) from error
