"""Copies between the host and the emulated NPU, and the pinned memory that asynchronous ones need.

An asynchronous copy may run at any time until the host has waited for it. So until then its source
must stay as it is, and its target holds junk.
"""

import torch

from tests.support.ascend.launching import launch
from tests.support.ascend.memory import allocation_of, on_host
from tests.support.ascend.state import npu_state, require
from tests.support.ascend.streams import device


def with_pinning(factory):
    """Wrap a tensor factory, since torch has no pinned allocator for a back end in Python."""

    def create(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        if pin_memory:
            tensor.untyped_storage().is_pinned_for_npu = True
        return tensor

    return create


def _bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


def _after(moment, finish):
    # The list keeps the tensors alive, as torch's allocator keeps their memory from reuse.
    device.copies.append((moment, finish))


def copy(source, target, non_blocking=False):
    """The kernel of `_copy_from`."""
    host = source if source.is_cpu else target if target.is_cpu else None
    is_async = host is not None and non_blocking
    is_async = is_async and hasattr(host.untyped_storage(), "is_pinned_for_npu")
    if host is not None and not is_async:
        npu_state.calls["blocking copy"] += 1
        device.stream.synchronize()
    require(not (is_async and device.capturing), "a graph would copy from the host at each replay")
    stream = device.stream
    if target.is_cpu:
        device.admit("copy_", [allocation_of(source)], [])
        if not is_async:
            return target.copy_(on_host(source))
        values = on_host(source).clone()
        require(target.is_contiguous(), "an asynchronous copy has a contiguous target")
        _bytes(target).fill_(255)
        _after((stream, stream.clock[stream]), torch.inference_mode()(lambda: target.copy_(values)))
        return target
    launch("copy_", lambda both: both[0].copy_(both[1]), (target, source), [target])
    if is_async:
        sent = _bytes(source).clone()
        rule = "a host buffer was reused under an asynchronous copy"
        _after((stream, stream.clock[stream]), lambda: require(_bytes(source).equal(sent), rule))
    return target
