"""The adapters that a step can use, in stacks that a plan reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.batch.inputs import Room
from vllm_piton.batch.step import Span
from vllm_piton.feeds.feed import Deal
from vllm_piton.feeds.rows import RowFeed
from vllm_piton.plugin.layers import PackedMethod
from vllm_piton.plugin.lora.files import Adapter
from vllm_piton.plugin.lora.sites import Site, Sites

_NONE = -1


class _Stacks:
    """Of one layer."""

    def __init__(
        self,
        method: PackedMethod,
        sites: Sequence[Site],
        sizes: tuple[int, int],
        room: Room,
        rows: RowFeed,
    ) -> None:
        (slots, most), columns = sizes, method.out_features
        self._sites, self._rows = sites, rows
        self._down = torch.zeros(
            slots, len(sites) * most, method.in_features, dtype=method.dtype, device=room.device
        )
        self._up = self._down.new_zeros(slots, most, columns)
        self._ranks = self._down.new_zeros(slots, dtype=torch.int32)
        self._bounds = torch.tensor(
            [0, *(x.columns.start for x in sites[1:]), columns], dtype=torch.int32
        )
        method.adapted = self

    @property
    def tensors(self) -> list[Tensor]:
        return [self._down, self._up, self._ranks]

    def __call__(self, base: Tensor, x: Tensor) -> Tensor:
        stacks = self._down, self._up, self._ranks, self._bounds
        return ops.add_low_rank(base, x, *stacks, self._rows.view(x.shape[0]))

    def load(self, slot: int, adapter: Adapter) -> None:
        down, up = (torch.zeros(x.shape[1:], dtype=x.dtype) for x in (self._down, self._up))
        highest = 0
        for part, (name, (rows, depth), columns) in zip(
            down.split(len(up)), self._sites, strict=True
        ):
            if change := adapter.changes.get(name):
                rank = len(change.down)
                part[:rank] = change.down[:, depth.start : depth.stop]
                up[:rank, columns.start : columns.stop] = change.up[rows.start : rows.stop].T
                highest = max(highest, rank)
        self._down[slot], self._up[slot], self._ranks[slot] = down, up, highest


class Slots(RowFeed):
    """Feeds each row's slot. The scheduler never puts more adapters in a step than there are."""

    def __init__(self, sites: Sites, count: int, most_rank: int, room: Room) -> None:
        super().__init__("i", room, self._of, _NONE)
        sizes = count, most_rank + -most_rank % ops.RANK_MULTIPLE
        methods = ((layer.quant_method, own) for layer, own in sites.by_layer.items())
        self._stacks = [
            _Stacks(x, own, sizes, room, self) for x, own in methods if isinstance(x, PackedMethod)
        ]
        self._count = count
        # By the adapter's id, the least recently used first.
        self._held: dict[int, tuple[int, Adapter]] = {}

    @property
    def weights(self) -> list[Tensor]:
        return [tensor for stacks in self._stacks for tensor in stacks.tensors]

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *self.weights]

    def fill(self, deal: Deal) -> None:
        # An adapter that is loaded in the place of another takes over its running requests.
        asked = filter(None, (span.request.adapter for span in deal.step.spans))
        wanted = {own.id: own for own in sorted(asked, key=lambda each: each.read_at)}
        # Those that are here go first, so that none of them makes way for another.
        for adapter in sorted(wanted.values(), key=lambda each: each.id not in self._held):
            slot, held = self._take_slot(adapter.id)
            if held and held.id == adapter.id and held.read_at > adapter.read_at:
                adapter = held
            if held is not adapter:
                for stacks in self._stacks:
                    stacks.load(slot, adapter)
            self._held[adapter.id] = slot, adapter
        super().fill(deal)

    def _take_slot(self, number: int) -> tuple[int, Adapter | None]:
        if number in self._held:
            return self._held.pop(number)
        if len(self._held) < self._count:
            return len(self._held), None
        return self._held.pop(next(iter(self._held)))

    def _of(self, span: Span) -> list[int]:
        adapter = span.request.adapter
        return [self._held[adapter.id][0] if adapter else _NONE] * len(span.tokens)
