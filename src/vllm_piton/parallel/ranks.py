"""One rank's place among the others, and the groups that it is in."""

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

# A rank waits for the others to load their weights. The heartbeat finds one that is lost.
_TIMEOUT = timedelta(hours=6)


def world_peers(layout: ParallelLayout) -> Peers:
    return Peers(distributed.group.WORLD if layout.world_size > 1 else None)


class Ranks:
    """Every rank must ask for the same groups in the same order, whether it uses them or not."""

    def __init__(self, layout: ParallelLayout, device: Device) -> None:
        self.layout, self._device = layout, device
        self.world_peers = world_peers(layout)
        self.coords = data, stage, context, tensor = layout.coords_of(
            distributed.get_rank() if self.world_peers else 0
        )
        # By their names in torch.distributed.
        self.purposes: dict[str, str] = {}
        self.tp_group = self.new_group("tensor", (data, stage, context))
        # All that have other rows for the experts, and so the context-parallel ranks too.
        self.dp_group = self.new_group("data", (stage, tensor))
        self.pcp_group = self.new_group("context", (data, stage, tensor))
        self.dcp_group = self.pcp_group if layout.dcp_size > 1 else Group()
        if layout.dcp_ranks_per_tp_group > 1:
            self.dcp_group = self.new_group(
                "cache", (data, stage, tensor // layout.dcp_ranks_per_tp_group)
            )
        self.pp_group = self.new_group("pipeline", (data, context, tensor), collective=False)
        self.engine_peers = self.new_peers(data)
        self.dcp_tp_peers = self.new_peers(
            (data, stage, context, tensor // layout.dcp_ranks_per_tp_group)
        )
        self.stage_peers = self.new_peers(stage)
        self.dp_peers = self.new_peers((stage, context, tensor))

    @property
    def is_first_stage(self) -> bool:
        return self.coords.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.coords.pp_rank == self.layout.pp_size - 1

    @cached_property
    def ep_group(self) -> Group:
        """The ranks of the stage, for an all-to-all."""
        return self.new_group("experts", self.coords.pp_rank)

    def new_group(self, purpose: str, key: Hashable, collective: bool = True) -> Group:
        """The ranks that give the same key, with the device's collectives."""
        if not (own := self._new_process_group(key, *self._device.collectives.backend(purpose))):
            return Group()
        if collective:
            self._device.collectives.connect(own)
        self.purposes[own.group_name] = purpose
        return Group(own.rank(), own.size(), own.group_name)

    def new_peers(self, key: Hashable, patience: timedelta = _TIMEOUT) -> Peers:
        """The ranks that give the same key."""
        return Peers(self._new_process_group(key, "gloo", None, patience))

    def _new_process_group(
        self, key: Hashable, backend: str, options: Any, patience: timedelta = _TIMEOUT
    ) -> distributed.ProcessGroup | None:
        alike = defaultdict(list)
        for rank, each in enumerate(self.world_peers.all_gather_object(key)):
            alike[each].append(rank)
        if not (several := [ranks for ranks in alike.values() if len(ranks) > 1]):
            return None
        own, _ = distributed.new_subgroups_by_enumeration(several, patience, backend, options)
        return own if isinstance(own, distributed.ProcessGroup) else None
