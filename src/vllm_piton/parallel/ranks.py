"""A rank's coordinates in the parallel layout, and its TP, PP, DP, EP, PCP and DCP groups."""

from collections import defaultdict
from collections.abc import Hashable
from datetime import timedelta
from functools import cached_property
from typing import Any

from torch import distributed

from vllm_piton.devices.interface.device import Device
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.layout import ParallelLayout
from vllm_piton.parallel.peers import Peers

# Long, because a rank waits for the others to load weights. The heartbeat detects a lost rank.
_TIMEOUT = timedelta(hours=6)


def world_peers(layout: ParallelLayout) -> Peers:
    """Return the host-side group of all ranks in `layout`."""
    return Peers(distributed.group.WORLD if layout.world_size > 1 else None)


class Ranks:
    """The process groups of one rank: `*_group` for the device, `*_peers` for the host.

    Creating a group is collective, so every rank must request the same groups in the same order,
    whether it uses them or not.
    """

    def __init__(self, layout: ParallelLayout, device: Device) -> None:
        self.layout, self._device = layout, device
        self.world_peers = world_peers(layout)
        self.coords = dp_rank, pp_rank, pcp_rank, tp_rank = layout.coords_of(
            distributed.get_rank() if self.world_peers else 0
        )
        # Each device group's purpose ("tensor", "data", ...), by its torch.distributed name.
        self.purposes: dict[str, str] = {}
        self.tp_group = self.new_group("tensor", (dp_rank, pp_rank, pcp_rank))
        # The ranks that bring different tokens to an MoE layer, which includes the PCP ranks.
        self.dp_group = self.new_group("data", (pp_rank, tp_rank))
        self.pcp_group = self.new_group("context", (dp_rank, pp_rank, tp_rank))
        self.dcp_group = self.pcp_group if layout.dcp_size > 1 else Group()
        if layout.dcp_ranks_per_tp_group > 1:
            self.dcp_group = self.new_group(
                "cache", (dp_rank, pp_rank, tp_rank // layout.dcp_ranks_per_tp_group)
            )
        self.pp_group = self.new_group("pipeline", (dp_rank, pcp_rank, tp_rank), collective=False)
        # All ranks of this DP replica.
        self.engine_peers = self.new_peers(dp_rank)
        # The ranks of this TP group that shard one KV cache under DCP.
        self.dcp_tp_peers = self.new_peers(
            (dp_rank, pp_rank, pcp_rank, tp_rank // layout.dcp_ranks_per_tp_group)
        )
        # All ranks of this PP stage, across DP replicas.
        self.stage_peers = self.new_peers(pp_rank)
        self.dp_peers = self.new_peers((pp_rank, pcp_rank, tp_rank))

    @property
    def is_first_stage(self) -> bool:
        """Whether this rank is in the first PP stage."""
        return self.coords.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        """Whether this rank is in the last PP stage."""
        return self.coords.pp_rank == self.layout.pp_size - 1

    @cached_property
    def ep_group(self) -> Group:
        """All ranks of this PP stage, for the EP all-to-all. Created on first use."""
        return self.new_group("experts", self.coords.pp_rank)

    def new_group(self, purpose: str, key: Hashable, collective: bool = True) -> Group:
        """Create a device group of the ranks that pass the same `key`. All ranks must call this.

        `purpose` selects the back end's options, such as HCCL's buffer size. Pass
        `collective=False` for a group that only sends and receives point to point.
        """
        process_group = self._new_process_group(key, *self._device.collectives.backend(purpose))
        if not process_group:
            return Group()
        if collective:
            self._device.collectives.connect(process_group)
        self.purposes[process_group.group_name] = purpose
        return Group(process_group.rank(), process_group.size(), process_group.group_name)

    def new_peers(self, key: Hashable, timeout: timedelta = _TIMEOUT) -> Peers:
        """Create a gloo group of the ranks that pass the same `key`. All ranks must call this."""
        return Peers(self._new_process_group(key, "gloo", None, timeout))

    def _new_process_group(
        self, key: Hashable, backend: str, options: Any, timeout: timedelta = _TIMEOUT
    ) -> distributed.ProcessGroup | None:
        ranks_by_key = defaultdict(list)
        for rank, rank_key in enumerate(self.world_peers.all_gather_object(key)):
            ranks_by_key[rank_key].append(rank)
        if not (subgroups := [ranks for ranks in ranks_by_key.values() if len(ranks) > 1]):
            return None
        process_group, _ = distributed.new_subgroups_by_enumeration(
            subgroups, timeout, backend, options
        )
        return process_group if isinstance(process_group, distributed.ProcessGroup) else None
