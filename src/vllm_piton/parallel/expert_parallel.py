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
_COLUMNS = 60
EMPTY = -1


class ExpertGroups(NamedTuple):
    tensor: Group
    data: Group
    # All the ranks of the stage, if any step goes by all-to-all.
    all_to_all: Group


class ExpertMap:
    """Each rank has equally many places. A place holds an expert, or is empty."""

    def __init__(self, held: Sequence[Sequence[int]], rank: int, device: torch.device) -> None:
        """`held` has the experts of each rank that has others."""
        self.per_rank = max(map(len, held))
        self.own = range(rank * self.per_rank, rank * self.per_rank + len(held[rank]))
        self.experts = [e for own in held for e in (*own, *[EMPTY] * (self.per_rank - len(own)))]
        count = max(self.experts) + 1
        spare = sum(map(len, held)) - count
        self._columns = max(_COLUMNS, spare + 1) if spare else 1
        self.places = self._table(self.experts).to(device)
        slots = [[self.own.index(p) if p in self.own else -1] for p in range(len(self.experts))]
        self.slots = torch.tensor(slots, dtype=torch.int32).to(device)
        # The rows that each expert has had, if they are counted.
        self.load: Tensor | None = None

    def move_to(self, experts: list[int]) -> None:
        """In place, since plans read the table."""
        self.experts = experts
        self.places.copy_(self._table(experts))

    def _table(self, experts: Sequence[int]) -> Tensor:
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
    map: ExpertMap
    # That of `ops.spread_experts`.
    most_rows: int = 0

    def by_all_gather(
        self, keys: Tensor, x: Tensor, shares: Tensor, chosen: Tensor, *stacks: Any
    ) -> Tensor:
        """Every rank sees all the rows. That takes few calls, and small groups."""
        tensor, data, _ = self.groups
        places = ops.assign(chosen, self.map.places, keys, None if tensor.rank else self.map.load)
        x, shares, places = map(data.gather_rows, (x, shares, places))
        slots = ops.assign(places, self.map.slots, None, None)
        return data.reduce_rows(ops.experts(x, shares, slots, *stacks))

    def by_all_to_all(
        self, keys: Tensor, x: Tensor, shares: Tensor, chosen: Tensor, *stacks: Any
    ) -> Tensor:
        """Each rank sends its share of the rows, and only to their experts."""
        tensor, _, everyone = self.groups
        keys, x, shares, chosen = map(tensor.own_rows, (keys, x, shares, chosen))
        places = ops.assign(chosen, self.map.places, keys, self.map.load)
        spread: Any = *stacks, self.most_rows, self.map.slots, everyone.size, everyone.name
        return tensor.among_zeros(ops.spread_experts(x, shares, places, *spread))
