"""Runs one operator on the emulated card, or records it in a graph."""

import torch

from tests.support.ascend import streams
from tests.support.ascend.memory import allocation_of, on_card, on_host
from tests.support.ascend.state import ND
from tests.support.ascend.streams import device


def mapped(change, value):
    """Changes each tensor in it."""
    if isinstance(value, list | tuple):
        return type(value)(mapped(change, each) for each in value)
    if isinstance(value, dict):
        return {key: mapped(change, each) for key, each in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


def tensors_in(value):
    found = []
    mapped(found.append, value)
    return found


def launch(name, compute, arguments, written=(), shapes=None):
    """`compute` takes the arguments on the host. `written` are those that it changes."""
    own = [each for each in tensors_in(arguments) if not each.is_cpu]
    hosts = {id(each): on_host(each) for each in own}
    # The host's own tensors are read now, and never again.
    given = mapped(lambda x: x.clone() if x.is_cpu else hosts[id(x)], arguments)
    reads = [allocation_of(each) for each in own]
    if device.updating:
        streams.renew(streams.Launch(name, lambda: compute(given), reads, shapes))
        return None

    result = compute(given)
    originals = {id(hosts[id(each)]): each for each in own}
    made = [each for each in tensors_in(result) if id(each) not in originals]
    originals |= {id(each): on_card(each, getattr(each, "format", ND)) for each in made}
    writes = [allocation_of(each) for each in (*written, *(originals[id(x)] for x in made))]
    device.admit(name, reads, writes)

    def again():
        fresh = [each for each in tensors_in(compute(given)) if id(each) not in given_ids]
        for target, values in zip(made, fresh, strict=True):
            target.copy_(values)

    if device.capturing:
        given_ids = {id(each) for each in hosts.values()}
        device.capturing.steps.append(streams.Launch(name, again, reads, shapes))
    return mapped(lambda x: originals[id(x)], result)
