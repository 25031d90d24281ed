"""Expert parallelism (EP): the expert map of an MoE layer, and token dispatch and combine."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.parallel.group import Group

# A token's position selects one of this many columns of the replica table. 60 divides evenly among
# up to six replicas.
_REPLICA_COLUMNS = 60
# Marks a physical expert that holds no logical expert.
EMPTY = -1


class ExpertGroups(NamedTuple):
    """The process groups that an MoE layer communicates over."""

    tp_group: Group
    dp_group: Group
    # All ranks of the PP stage if any step uses all-to-all, and otherwise a group of one.
    ep_group: Group


class ExpertMap:
    """The placement of one MoE layer's logical experts on the EP ranks.

    Every rank has `num_local_experts` physical experts, each a replica of a logical expert or
    `EMPTY`. Two device tables serve routing:
    - `logical_to_physical` [num_logical_experts, num_columns] lists each expert's replicas.
    - `physical_to_local` [num_physical_experts, 1] is the index on this rank, or -1.
    """

    def __init__(
        self, experts_by_rank: Sequence[Sequence[int]], rank: int, device: torch.device
    ) -> None:
        """`experts_by_rank` lists each EP rank's logical experts. Without EP it has one list."""
        self.num_local_experts = max(map(len, experts_by_rank))
        self.local_range = range(
            rank * self.num_local_experts,
            rank * self.num_local_experts + len(experts_by_rank[rank]),
        )
        self.physical_to_logical = [
            e
            for local in experts_by_rank
            for e in (*local, *[EMPTY] * (self.num_local_experts - len(local)))
        ]
        num_logical = max(self.physical_to_logical) + 1
        num_redundant = sum(map(len, experts_by_rank)) - num_logical
        self._columns = max(_REPLICA_COLUMNS, num_redundant + 1) if num_redundant else 1
        self.logical_to_physical = self._replica_table(self.physical_to_logical).to(device)
        local_indices = [
            [self.local_range.index(p) if p in self.local_range else -1]
            for p in range(len(self.physical_to_logical))
        ]
        self.physical_to_local = torch.tensor(local_indices, dtype=torch.int32).to(device)
        # [num_logical_experts]: tokens routed to each expert. Set only when EPLB is on.
        self.load: Tensor | None = None

    @property
    def is_identity(self) -> bool:
        """Whether each logical expert is, and will stay, the physical expert of the same id."""
        experts = self.physical_to_logical
        return self.load is None and experts == list(range(len(experts)))

    def local_ids(self, topk_ids: Tensor) -> Tensor:
        """Map routed expert ids to their first replicas' indices on this rank, or to -1."""
        physical_ids = ops.map_experts(topk_ids, self.logical_to_physical, None, None)
        return ops.map_experts(physical_ids, self.physical_to_local, None, None)

    def update(self, physical_to_logical: list[int]) -> None:
        """Adopt a new placement. The table changes in place, because captured graphs read it."""
        self.physical_to_logical = physical_to_logical
        self.logical_to_physical.copy_(self._replica_table(physical_to_logical))

    def _replica_table(self, experts: Sequence[int]) -> Tensor:
        replicas = defaultdict(list)
        for physical, expert in enumerate(experts):
            replicas[expert].append(physical)
        rows = [list(islice(cycle(replicas[e]), self._columns)) for e in range(max(experts) + 1)]
        return torch.tensor(rows, dtype=torch.int32)


class ExpertExchange(NamedTuple):
    """Runs an MoE layer's experts across ranks, by all-gather or by all-to-all.

    Both methods take `routing_positions` [num_tokens, 1], which select among an expert's replicas,
    and `dp_num_tokens`, as `ops.moe_all_to_all` does. Then follow the arguments of
    `ops.moe_experts`. Both return a partial sum [num_tokens, hidden_size] that the caller must
    still all-reduce over the TP group.
    """

    groups: ExpertGroups
    expert_map: ExpertMap
    # The per-rank token limit when ranks may send different counts, or 0 for equal counts.
    max_num_tokens: int = 0
    # `fused_group` and `fused_min_tokens` of `ops.moe_all_gather`.
    fused: tuple[str, int] = "", 0

    def by_all_gather(
        self, routing_positions: Tensor, dp_num_tokens: Tensor | None, *moe_args: Any
    ) -> Tensor:
        """All-gather the tokens over DP, run the local experts, and reduce-scatter the result."""
        tp_group, dp_group, _ = self.groups
        load = None if tp_group.rank else self.expert_map.load
        placement = self._placement(routing_positions, load)
        arguments: Any = (
            *moe_args,
            *placement,
            dp_num_tokens,
            *self.fused,
            dp_group.size,
            dp_group.name,
        )
        return ops.moe_all_gather(*arguments)

    def by_all_to_all(
        self,
        routing_positions: Tensor,
        dp_num_tokens: Tensor | None,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *expert_args: Any,
    ) -> Tensor:
        """Dispatch this rank's share of the tokens only to their experts' ranks, and combine."""
        tp_group, _, ep_group = self.groups
        routing_positions, x, topk_weights, topk_ids = map(
            tp_group.local_tokens, (routing_positions, x, topk_weights, topk_ids)
        )
        placement = self._placement(routing_positions, self.expert_map.load)
        counts = dp_num_tokens, self.max_num_tokens
        arguments: Any = *expert_args, *placement, *counts, ep_group.size, ep_group.name
        return tp_group.scatter_into_zeros(
            ops.moe_all_to_all(x, topk_weights, topk_ids, *arguments)
        )

    def _placement(self, routing_positions: Tensor, load: Tensor | None) -> tuple[Any, ...]:
        """Return the operators' arguments that say where each token's experts are."""
        experts = self.expert_map
        tables = experts.logical_to_physical, experts.physical_to_local
        return routing_positions, *tables, experts.is_identity, load
