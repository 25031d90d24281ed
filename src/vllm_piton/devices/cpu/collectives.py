"""The collectives as calls to the native entries, for a group that has a link.

A function takes a launcher and the link, then the operator's results, then its arguments.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.cpu._native import Launcher, Link
from vllm_piton.devices.cpu.kernels import run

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


LAUNCHES: Mapping[ops.Operator[..., Any], Callable[..., None]] = MappingProxyType(
    {
        ops.all_reduce: _exchange,
        ops.all_gather: _exchange,
        ops.reduce_scatter: _exchange,
        ops.all_to_all: _exchange,
        ops.dispatch: _by_experts,
        ops.combine: _by_experts,
        ops.broadcast: _broadcast,
        ops.linear_all_reduce: _linear_all_reduce,
    }
)


def _run(launcher: Launcher, links: Links, operator: ops.Operator[..., Any], *args: Any) -> Any:
    if (link := links.get(args[-1])) is None:
        return operator.reference(*args)
    return run(partial(LAUNCHES[operator], launcher, link), operator, *args)


def collective_kernels(launcher: Launcher, links: Links) -> ops.Kernels:
    return {operator.name: partial(_run, launcher, links, operator) for operator in LAUNCHES}
