"""EPLB, the expert-parallel load balancer: moves MoE experts between EP ranks while serving.

The goal is an equal token count on every rank. `--enable-eplb` turns it on. vLLM's EPLB policy
chooses the placement, and this module collects the load and transfers the weights.
"""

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
# Maps the load [num_layers, num_logical_experts] and the current physical-to-logical map
# [num_layers, num_physical_experts] to a new physical-to-logical map.
EplbPolicy = Callable[[Tensor, Tensor], Tensor]


class EplbLayer(NamedTuple):
    """One MoE layer whose experts EPLB can move."""

    expert_map: ExpertMap
    # Every per-expert tensor of the layer, each [num_local_experts, ...].
    tensors: list[Tensor]


class EplbSchedule(NamedTuple):
    """Rebalance every `step_interval` steps, on the load of the last `window_size` steps."""

    step_interval: int
    window_size: int


def balancedness(load: Tensor, physical_to_logical: Tensor, ep_size: int) -> float:
    """Return the mean rank load over the maximum, each summed over layers. 1 is perfectly even.

    `load` is [num_layers, num_logical_experts], and an expert's replicas share its load equally.
    """
    replicas = torch.zeros_like(load).scatter_add_(
        1, physical_to_logical, torch.ones_like(physical_to_logical)
    )
    by_rank = (load / replicas).gather(1, physical_to_logical).unflatten(1, (ep_size, -1)).sum(-1)
    return float(by_rank.mean(1).sum() / by_rank.amax(1).sum())


class EplbBalancer:
    """Runs EPLB for one PP stage.

    All ranks of a stage run the same steps, so each knows when to rebalance by counting steps.
    """

    def __init__(
        self,
        layers: Sequence[EplbLayer],
        group: Group,
        peers: Peers,
        schedule: EplbSchedule,
        policy: EplbPolicy,
    ) -> None:
        formats = [[(x.shape, x.dtype) for x in layer.tensors] for layer in layers]
        if any(other != formats for other in peers.all_gather_object(formats)):
            raise StartupError(
                "The experts of an MoE layer are not all quantized alike, so EPLB cannot move "
                "them. Leave out --enable-eplb."
            )
        self._layers, self._group, self._peers = layers, group, peers
        self._schedule, self._policy = schedule, policy
        self._steps = 0
        self._moves: deque[tuple[EplbLayer, list[int]]] = deque()
        tables = (layer.expert_map.logical_to_physical for layer in layers)
        self._loads = [table.new_zeros(len(table)).long() for table in tables]
        for layer, load in zip(layers, self._loads, strict=True):
            layer.expert_map.load = load

    def step(self) -> None:
        """Advance EPLB by one step, moving at most one layer to bound the added latency."""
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
        """Ask the policy for a new placement, and queue the moves if it improves the balance."""
        load = torch.stack(self._loads).cpu()
        distributed.all_reduce(load, group=self._peers.group)
        current = torch.tensor([layer.expert_map.physical_to_logical for layer in self._layers])
        # Only rank 0 runs the policy, because two hosts could break ties differently.
        planned = current.clone() if self._group.rank else self._policy(load, current).contiguous()
        distributed.broadcast(planned, group=self._peers.group, group_src=0)
        before, after = (
            balancedness(load, placement, self._group.size) for placement in (current, planned)
        )
        if after > before:
            self._moves += zip(self._layers, planned.tolist(), strict=True)
        if self._moves and not self._group.rank:
            _logger.info(
                "EPLB is moving experts, for a balancedness of %.2f from %.2f.", after, before
            )

    def _move_experts(self, layer: EplbLayer, target_map: list[int]) -> None:
        """Transfer one layer's expert weights to match `target_map`, and update its expert map."""
        current = layer.expert_map.physical_to_logical
        local_range = layer.expert_map.local_range
        num_local = layer.expert_map.num_local_experts
        group, transfers, arrivals = ops.process_group(self._group.name), list[Any](), []

        def parts_at(physical: int) -> list[Tensor]:
            return [tensor[local_range.index(physical)] for tensor in layer.tensors]

        def transfer(p2p_op: Callable[..., Any], parts: list[Tensor], physical: int) -> None:
            peer = physical // num_local
            transfers.extend(
                distributed.P2POp(p2p_op, x, group=group, group_peer=peer) for x in parts
            )

        for physical in (i for i, expert in enumerate(target_map) if expert != current[i]):
            holders = [i for i, expert in enumerate(current) if expert == target_map[physical]]
            same_rank = [i for i in holders if i // num_local == physical // num_local]
            source = same_rank[0] if same_rank else holders[physical % len(holders)]
            if physical in local_range:
                arrivals.append(
                    (physical, [x.clone() for x in parts_at(source if same_rank else physical)])
                )
            if physical in local_range and not same_rank:
                transfer(distributed.irecv, arrivals[-1][1], source)
            elif source in local_range and not same_rank:
                transfer(distributed.isend, parts_at(source), physical)
        for work in distributed.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        for physical, parts in arrivals:
            for target, part in zip(parts_at(physical), parts, strict=True):
                target.copy_(part)
        layer.expert_map.update(target_map)
