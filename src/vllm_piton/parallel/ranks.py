"""One rank's place among the others, and the groups that it is in."""

from collections import defaultdict
from collections.abc import Hashable
from datetime import timedelta
from functools import cached_property
from typing import Any

from torch import distributed

from vllm_piton.devices.interface.device import Device
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.layout import Layout
from vllm_piton.parallel.peers import Peers

# A rank waits for the others to load their weights. The heartbeat finds one that is lost.
_PATIENCE = timedelta(hours=6)


def everyone(layout: Layout) -> Peers:
    return Peers(distributed.group.WORLD if layout.size > 1 else None)


class Ranks:
    """Every rank must ask for the same groups in the same order, whether it uses them or not."""

    def __init__(self, layout: Layout, device: Device) -> None:
        self.layout, self._device = layout, device
        self.everyone = everyone(layout)
        self.place = data, stage, context, tensor = layout.place_of(
            distributed.get_rank() if self.everyone else 0
        )
        # By their names in torch.distributed.
        self.purposes: dict[str, str] = {}
        self.tensor = self.group("tensor", (data, stage, context))
        # All that have other rows for the experts, and so the context-parallel ranks too.
        self.data = self.group("data", (stage, tensor))
        self.context = self.group("context", (data, stage, tensor))
        self.cache = self.context if layout.cache > 1 else Group()
        if layout.head_sharers > 1:
            self.cache = self.group("cache", (data, stage, tensor // layout.head_sharers))
        self.pipeline = self.group("pipeline", (data, context, tensor), collective=False)
        self.engine_peers = self.peers(data)
        self.head_sharers = self.peers((data, stage, context, tensor // layout.head_sharers))
        self.stage_peers = self.peers(stage)
        self.data_peers = self.peers((stage, context, tensor))

    @property
    def is_first_stage(self) -> bool:
        return self.place.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.place.stage == self.layout.pipeline - 1

    @cached_property
    def experts(self) -> Group:
        """The ranks of the stage, for an all-to-all."""
        return self.group("experts", self.place.stage)

    def group(self, purpose: str, key: Hashable, collective: bool = True) -> Group:
        """The ranks that give the same key, with the device's collectives."""
        if not (own := self._joined(key, *self._device.collectives.backend(purpose))):
            return Group()
        if collective:
            self._device.collectives.connect(own)
        self.purposes[own.group_name] = purpose
        return Group(own.rank(), own.size(), own.group_name)

    def peers(self, key: Hashable, patience: timedelta = _PATIENCE) -> Peers:
        """The ranks that give the same key."""
        return Peers(self._joined(key, "gloo", None, patience))

    def _joined(
        self, key: Hashable, backend: str, options: Any, patience: timedelta = _PATIENCE
    ) -> distributed.ProcessGroup | None:
        alike = defaultdict(list)
        for rank, each in enumerate(self.everyone.gathered(key)):
            alike[each].append(rank)
        if not (several := [ranks for ranks in alike.values() if len(ranks) > 1]):
            return None
        own, _ = distributed.new_subgroups_by_enumeration(several, patience, backend, options)
        return own if isinstance(own, distributed.ProcessGroup) else None
