"""Launches one operator on the emulated NPU, and records it if an ACL graph is being captured."""

import torch

from tests.support.ascend import streams
from tests.support.ascend.memory import allocation_of, on_host, to_npu
from tests.support.ascend.state import ND
from tests.support.ascend.streams import device


def mapped(change, value):
    """Apply `change` to every tensor in a nest of lists, tuples and dicts."""
    if isinstance(value, list | tuple):
        return type(value)(mapped(change, item) for item in value)
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


def tensors_in(value):
    """Return the tensors in a nest of lists, tuples and dicts."""
    tensors = []
    mapped(tensors.append, value)
    return tensors


def launch(name, compute, arguments, written=(), shapes=None):
    """Run `compute` on host aliases of `arguments`, and return its results as NPU tensors.

    `written` lists the arguments that it mutates. A graph task update must keep `shapes` the same.
    """
    npu_tensors = [item for item in tensors_in(arguments) if not item.is_cpu]
    hosts = {id(item): on_host(item) for item in npu_tensors}
    # Host tensors are read once, at launch, so a replay sees their values at capture.
    host_args = mapped(lambda x: x.clone() if x.is_cpu else hosts[id(x)], arguments)
    reads = [allocation_of(item) for item in npu_tensors]
    if device.updating:
        streams.update_task(streams.Launch(name, lambda: compute(host_args), reads, shapes))
        return None

    result = compute(host_args)
    originals = {id(hosts[id(item)]): item for item in npu_tensors}
    outputs = [item for item in tensors_in(result) if id(item) not in originals]
    originals |= {id(item): to_npu(item, getattr(item, "format", ND)) for item in outputs}
    writes = [allocation_of(item) for item in (*written, *(originals[id(x)] for x in outputs))]
    device.admit(name, reads, writes)

    def again():
        fresh = [item for item in tensors_in(compute(host_args)) if id(item) not in input_ids]
        for target, values in zip(outputs, fresh, strict=True):
            target.copy_(values)

    if device.capturing:
        input_ids = {id(item) for item in hosts.values()}
        device.capturing.steps.append(streams.Launch(name, again, reads, shapes))
    return mapped(lambda x: originals[id(x)], result)
