"""The adapters that a step can use, in stacks that a plan reads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_piton import ops
from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.attention_metadata.per_token import PerTokenBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.step import Span
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.layers.basic import PackedLinearMethod
from vllm_piton.plugin.layers.finegrained_tp import finegrained_tp_of
from vllm_piton.plugin.lora.adapter import Adapter
from vllm_piton.plugin.lora.targets import LoRATarget, LoRATargets, Submatrix

_NONE = -1


def _moved(extent: range, by: int) -> range:
    return range(extent.start + by, extent.stop + by)


def _of_all_engines(sites: Sequence[LoRATarget], engines: Group, width: int) -> list[LoRATarget]:
    """Those of a layer that is cut by its outputs, for each engine's `width` columns in turn."""
    return [
        LoRATarget(
            name, Submatrix(_moved(rows, step * len(rows)), depth), _moved(columns, peer * width)
        )
        for peer, step in enumerate(range(-engines.rank, engines.size - engines.rank))
        for name, (rows, depth), columns in sites
    ]


def _over_all_engines(site: LoRATarget, engines: Group) -> LoRATarget:
    """That of a layer that is cut by its inputs."""
    rows, depth = site.block
    first = depth.start - engines.rank * len(depth)
    return site._replace(block=Submatrix(rows, range(first, first + engines.size * len(depth))))


class _Stacks:
    """Of one layer.

    An engine has only the adapters of its own requests. So where engines share a layer, each
    computes the whole low-rank product of its own rows.
    """

    def __init__(
        self,
        layer: Any,
        sites: Sequence[LoRATarget],
        sizes: tuple[int, int],
        room: BufferLimits,
        rows: PerTokenBuilder,
    ) -> None:
        method, (slots, most), regrouping = layer.quant_method, sizes, finegrained_tp_of(layer)
        depth, columns = method.in_features, method.out_features
        self._engines, self._sharers = engines, _ = regrouping.dp_group, regrouping.token_group
        self._cuts_inputs = isinstance(layer, RowParallelLinear)
        if self._cuts_inputs:
            sites = [_over_all_engines(each, engines) for each in sites]
            depth = depth * engines.size
        else:
            sites, columns = _of_all_engines(sites, engines, columns), columns * engines.size
        self._sites, self._rows = sites, rows
        self._down = torch.zeros(
            slots, len(sites) * most, depth, dtype=method.dtype, device=room.device
        )
        self._up = self._down.new_zeros(slots, most, columns)
        self._ranks = self._down.new_zeros(slots, dtype=torch.int32)
        self._bounds = torch.tensor(
            [0, *(x.columns.start for x in sites[1:]), columns], dtype=torch.int32
        )
        method.apply_lora = self

    @property
    def tensors(self) -> list[Tensor]:
        return [self._down, self._up, self._ranks]

    def __call__(self, base: Tensor, x: Tensor) -> Tensor:
        engines = self._engines
        if engines.size == 1:
            return self._added(base, x)
        if self._cuts_inputs:
            own = engines.to_token_shards(x)
            # The sum over the engines follows.
            return base + engines.scatter_into_zeros(
                self._added(engines.local_tokens(base) * 0, own)
            )
        whole = self._added(engines.to_token_shards(base), engines.local_tokens(x))
        return engines.to_column_shards(whole)

    def _added(self, base: Tensor, x: Tensor) -> Tensor:
        slots = self._sharers.local_tokens(self._rows.view(x.shape[0] * self._sharers.size))
        stacks = self._down, self._up, self._ranks, self._bounds
        return ops.apply_lora(base, x, *stacks, slots.contiguous())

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


class LoRASlots(PerTokenBuilder):
    """Feeds each row's slot. The scheduler never puts more adapters in a step than there are."""

    def __init__(self, sites: LoRATargets, count: int, most_rank: int, room: BufferLimits) -> None:
        super().__init__("i", room, self._of, _NONE)
        sizes = count, most_rank + -most_rank % ops.LORA_RANK_MULTIPLE
        self._stacks = [
            _Stacks(layer, own, sizes, room, self)
            for layer, own in sites.by_layer.items()
            if isinstance(layer.quant_method, PackedLinearMethod)
        ]
        self._count = count
        # The slots by their adapter's digest, the least recently used first.
        self._held: dict[str, int] = {}

    @property
    def weights(self) -> list[Tensor]:
        return [tensor for stacks in self._stacks for tensor in stacks.tensors]

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *self.weights]

    def fill(self, deal: TokenLayout) -> None:
        asked = filter(None, (span.request.lora_request for span in deal.step.spans))
        wanted = {adapter.digest: adapter for adapter in asked}
        # Those that are here go first, so that none of them makes way for another.
        for digest in sorted(wanted, key=lambda each: each not in self._held):
            slot = self._held.pop(digest, None)
            self._held[digest] = self._load(wanted[digest]) if slot is None else slot
        super().fill(deal)

    def _load(self, adapter: Adapter) -> int:
        """Returns its slot: a free one, or else that of the least recently used adapter."""
        is_full = len(self._held) == self._count
        slot = self._held.pop(next(iter(self._held))) if is_full else len(self._held)
        for stacks in self._stacks:
            stacks.load(slot, adapter)
        return slot

    def _of(self, span: Span) -> list[int]:
        adapter = span.request.lora_request
        return [self._held[adapter.digest] if adapter else _NONE] * len(span.tokens)
