"""Where a layer's experts lie, and the two ways in which rows reach them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.parallel.group import Group

# A row's position picks one of this many columns of replicas. Up to six share them evenly.
_REPLICA_COLUMNS = 60
EMPTY = -1


class ExpertGroups(NamedTuple):
    tp_group: Group
    dp_group: Group
    # All the ranks of the stage, if any step goes by all-to-all.
    ep_group: Group


class ExpertMap:
    """Each rank has equally many places. A place holds an expert, or is empty."""

    def __init__(self, held: Sequence[Sequence[int]], rank: int, device: torch.device) -> None:
        """`held` has the experts of each rank that has others."""
        self.num_local_experts = max(map(len, held))
        self.local_range = range(
            rank * self.num_local_experts, rank * self.num_local_experts + len(held[rank])
        )
        self.physical_to_logical = [
            e for own in held for e in (*own, *[EMPTY] * (self.num_local_experts - len(own)))
        ]
        count = max(self.physical_to_logical) + 1
        spare = sum(map(len, held)) - count
        self._columns = max(_REPLICA_COLUMNS, spare + 1) if spare else 1
        self.logical_to_physical = self._replica_table(self.physical_to_logical).to(device)
        slots = [
            [self.local_range.index(p) if p in self.local_range else -1]
            for p in range(len(self.physical_to_logical))
        ]
        self.physical_to_local = torch.tensor(slots, dtype=torch.int32).to(device)
        # The rows that each expert has had, if they are counted.
        self.load: Tensor | None = None

    def update(self, experts: list[int]) -> None:
        """In place, since plans read the table."""
        self.physical_to_logical = experts
        self.logical_to_physical.copy_(self._replica_table(experts))

    def _replica_table(self, experts: Sequence[int]) -> Tensor:
        replicas = defaultdict(list)
        for place, expert in enumerate(experts):
            replicas[expert].append(place)
        rows = [list(islice(cycle(replicas[e]), self._columns)) for e in range(max(experts) + 1)]
        return torch.tensor(rows, dtype=torch.int32)


class ExpertExchange(NamedTuple):
    """Both ways give a sum in parts, which the tensor-parallel ranks have yet to add up.

    They take the arguments of `ops.experts`, and first the keys of `ops.assign`.
    """

    groups: ExpertGroups
    expert_map: ExpertMap
    # That of `ops.moe_all_to_all`.
    max_num_tokens: int = 0

    def by_all_gather(
        self, keys: Tensor, x: Tensor, shares: Tensor, chosen: Tensor, *stacks: Any
    ) -> Tensor:
        """Every rank sees all the rows. That takes few calls, and small groups."""
        tensor, data, _ = self.groups
        places = ops.map_experts(
            chosen,
            self.expert_map.logical_to_physical,
            keys,
            None if tensor.rank else self.expert_map.load,
        )
        x, shares, places = map(data.all_gather_tokens, (x, shares, places))
        slots = ops.map_experts(places, self.expert_map.physical_to_local, None, None)
        return data.reduce_scatter_tokens(ops.moe_experts(x, shares, slots, *stacks))

    def by_all_to_all(
        self, keys: Tensor, x: Tensor, shares: Tensor, chosen: Tensor, *stacks: Any
    ) -> Tensor:
        """Each rank sends its share of the rows, and only to their experts."""
        tensor, _, everyone = self.groups
        keys, x, shares, chosen = map(tensor.local_tokens, (keys, x, shares, chosen))
        places = ops.map_experts(
            chosen, self.expert_map.logical_to_physical, keys, self.expert_map.load
        )
        spread: Any = (
            *stacks,
            self.max_num_tokens,
            self.expert_map.physical_to_local,
            everyone.size,
            everyone.name,
        )
        return tensor.scatter_into_zeros(ops.moe_all_to_all(x, shares, places, *spread))
