"""Moves experts between ranks while they serve, so that each rank gets as many rows."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from vllm_piton import ops
from vllm_piton.errors import StartupError
from vllm_piton.parallel.expert_parallel import ExpertMap
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.peers import Peers

_logger = logging.getLogger("vllm.piton")
# From the load [layers, experts] and each place's expert [layers, places] to new experts.
EplbPolicy = Callable[[Tensor, Tensor], Tensor]


class EplbLayer(NamedTuple):
    expert_map: ExpertMap
    # All that the layer has for each expert, with this rank's places in the first dimension.
    tensors: list[Tensor]


class EplbSchedule(NamedTuple):
    """In steps."""

    step_interval: int
    window_size: int


def balancedness(load: Tensor, experts: Tensor, ranks: int) -> float:
    """A rank's mean load over the largest, summed over the layers. 1 is even."""
    replicas = torch.zeros_like(load).scatter_add_(1, experts, torch.ones_like(experts))
    by_rank = (load / replicas).gather(1, experts).unflatten(1, (ranks, -1)).sum(-1)
    return float(by_rank.mean(1).sum() / by_rank.amax(1).sum())


class EplbBalancer:
    """The ranks of a stage take the same steps, so each knows by counting when to act."""

    def __init__(
        self,
        layers: Sequence[EplbLayer],
        group: Group,
        peers: Peers,
        schedule: EplbSchedule,
        policy: EplbPolicy,
    ) -> None:
        forms = [[(each.shape, each.dtype) for each in layer.tensors] for layer in layers]
        if any(other != forms for other in peers.all_gather_object(forms)):
            raise StartupError(
                "The experts of a layer are not all quantized alike, so they cannot change places. "
                "Leave out --enable-eplb."
            )
        self._layers, self._group, self._peers = layers, group, peers
        self._schedule, self._policy = schedule, policy
        self._steps = 0
        self._moves: deque[tuple[EplbLayer, list[int]]] = deque()
        self._loads = [
            each.expert_map.logical_to_physical.new_zeros(
                len(each.expert_map.logical_to_physical)
            ).long()
            for each in layers
        ]
        for layer, load in zip(layers, self._loads, strict=True):
            layer.expert_map.load = load

    def step(self) -> None:
        """Moves one layer at a time, so that no token waits for all."""
        self._steps += 1
        interval, window = self._schedule
        if self._moves:
            self._move_experts(*self._moves.popleft())
        elif self._layers and self._steps >= interval:
            self._rebalance()
            self._steps = 0
        if self._steps == max(0, interval - window):
            for load in self._loads:
                load.zero_()

    def _rebalance(self) -> None:
        load = torch.stack(self._loads).cpu()
        distributed.all_reduce(load, group=self._peers.group)
        now = torch.tensor([layer.expert_map.physical_to_logical for layer in self._layers])
        # Only one rank's plan counts, in case two hosts sort ties differently.
        planned = now.clone() if self._group.rank else self._policy(load, now).contiguous()
        distributed.broadcast(planned, group=self._peers.group, group_src=0)
        before, after = (balancedness(load, each, self._group.size) for each in (now, planned))
        if after > before:
            self._moves += zip(self._layers, planned.tolist(), strict=True)
        if self._moves and not self._group.rank:
            _logger.info("Piton moves experts, for a balance of %.2f from %.2f.", after, before)

    def _move_experts(self, layer: EplbLayer, wanted: list[int]) -> None:
        now, own, per_rank = (
            layer.expert_map.physical_to_logical,
            layer.expert_map.local_range,
            layer.expert_map.num_local_experts,
        )
        group, transfers, arrivals = ops.process_group(self._group.name), list[Any](), []

        def parts_at(place: int) -> list[Tensor]:
            return [each[own.index(place)] for each in layer.tensors]

        def transfer(how: Callable[..., Any], parts: list[Tensor], place: int) -> None:
            peer = place // per_rank
            transfers.extend(distributed.P2POp(how, x, group=group, group_peer=peer) for x in parts)

        for place in (each for each, expert in enumerate(wanted) if expert != now[each]):
            holders = [each for each, expert in enumerate(now) if expert == wanted[place]]
            near = [each for each in holders if each // per_rank == place // per_rank]
            source = near[0] if near else holders[place % len(holders)]
            if place in own:
                arrivals.append((place, [x.clone() for x in parts_at(source if near else place)]))
            if place in own and not near:
                transfer(distributed.irecv, arrivals[-1][1], source)
            elif source in own and not near:
                transfer(distributed.isend, parts_at(source), place)
        for work in distributed.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        for place, parts in arrivals:
            for target, part in zip(parts_at(place), parts, strict=True):
                target.copy_(part)
        layer.expert_map.update(wanted)
