"""The CPU's collectives: in shared memory for a group on one host, and on gloo for any other."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch.distributed import ProcessGroup

from vllm_piton import ops
from vllm_piton.devices.cpu._native import Launcher, Link
from vllm_piton.devices.cpu.kernels import COLLECTIVE_LAUNCHES, run
from vllm_piton.devices.cpu.shm_links import link_of
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.devices.ring import Ring

# Shared-memory links by the name of the process group, which is every collective's last argument.
Links = Mapping[str, Link]


def collective_kernels(launcher: Launcher, links: Links) -> ops.Kernels:
    """Return the collectives' kernels. They look a group up in `links` at each call."""
    ring = Ring()
    on_gloo: dict[Any, Any] = {
        ops.ring_shift: ring.ring_shift,
        ops.start_ring_shift: ring.start_ring_shift,
    }

    def kernel(operator: ops.Operator[..., Any], *args: Any) -> Any:
        if (link := links.get(args[-1])) is None:
            return on_gloo.get(operator, operator.reference)(*args)
        return run(partial(COLLECTIVE_LAUNCHES[operator], launcher, link), operator, *args)

    return {operator.name: partial(kernel, operator) for operator in COLLECTIVE_LAUNCHES}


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

    def can_fuse_all_to_all(self, moe: MoEShape, weights: Sequence[ops.PackedWeight]) -> bool:
        return False

    def all_to_all_bytes(self, moe: MoEShape, num_tokens: int) -> int:
        return 0
