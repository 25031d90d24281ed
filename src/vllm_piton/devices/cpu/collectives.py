"""The collectives as calls to the native entries, for a group that has a link.

A function takes a launcher and the link, then the operator's results, then its arguments.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_piton import ops
from vllm_piton.devices.cpu._native import Launcher, Link
from vllm_piton.devices.cpu.kernels import run
from vllm_piton.devices.cpu.shm_links import link_of
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.devices.ring import Ring

# By the name of the group, which is every collective's last argument.
Links = Mapping[str, Link]


def _exchange(launch: Launcher, link: Link, out: Tensor, x: Tensor, *_: object) -> None:
    """The shapes tell which one it is."""
    launch.exchange(link, out, x, None, 0)


def _by_experts(launch: Launcher, link: Link, *args: Any) -> None:
    launch.exchange(link, *args[:4])


def _linear_all_reduce(launch: Launcher, link: Link, *args: Any) -> None:
    launch.linear_all_reduce(link, *args[:4])


def _broadcast(launch: Launcher, link: Link, x: Tensor, root: int, group: str) -> None:
    launch.broadcast(link, x, root)


def _pass_on(launch: Launcher, link: Link, out: Tensor, x: Tensor, group: str) -> None:
    launch.ring_shift(link, out, x)


def _start_passing(*_: object) -> None:
    """The cores that would compute meanwhile are those that copy."""


LAUNCHES: Mapping[ops.Operator[..., Any], Callable[..., None]] = MappingProxyType(
    {
        ops.all_reduce: _exchange,
        ops.all_gather: _exchange,
        ops.reduce_scatter: _exchange,
        ops.all_to_all: _exchange,
        ops.dispatch: _by_experts,
        ops.combine: _by_experts,
        ops.broadcast: _broadcast,
        ops.ring_shift: _pass_on,
        ops.start_ring_shift: _start_passing,
        ops.linear_all_reduce: _linear_all_reduce,
    }
)


def collective_kernels(launcher: Launcher, links: Links) -> ops.Kernels:
    ring = Ring()
    on_gloo: dict[Any, Any] = {
        ops.ring_shift: ring.ring_shift,
        ops.start_ring_shift: ring.start_ring_shift,
    }

    def kernel(operator: ops.Operator[..., Any], *args: Any) -> Any:
        if (link := links.get(args[-1])) is None:
            return on_gloo.get(operator, operator.reference)(*args)
        return run(partial(LAUNCHES[operator], launcher, link), operator, *args)

    return {operator.name: partial(kernel, operator) for operator in LAUNCHES}


class CpuCollectives:
    """The CPU's `DeviceCollectives`: shared memory within a host, and gloo between hosts."""

    supports_uneven_tokens = False

    def __init__(self) -> None:
        # By the name of the group. A group that spans hosts has none.
        self.links: dict[str, Link] = {}

    def backend(self, purpose: str) -> tuple[str, Any]:
        return "gloo", None

    def connect(self, group: ProcessGroup) -> None:
        if link := link_of(group):
            self.links[group.group_name] = link

    def all_to_all_token_range(self, moe: MoEShape) -> range:
        # With fewer tokens, the extra calls cost more than the bytes that all-to-all saves.
        return range(16, 2**31)
