"""One layer's attention, where a step's rows or a request's cache lie on several ranks.

A prompt's rows see two kinds of keys. Those of this step go round the ring. Those of earlier steps
stay where they are cached, and the queries go to them. So all that is sent is in proportion to the
step's rows, however long the context, and one plan holds for all steps.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.batch.inputs import Lookup
from vllm_piton.kv_cache.spec import LayerCache
from vllm_piton.parallel.context.inputs import SplitInputs


class Attend(Protocol):
    def __call__(
        self,
        out: Tensor,
        log_sum_exp: Tensor | None,
        query: Tensor,
        cache: LayerCache,
        lookup: Lookup,
        causal: bool,
    ) -> None: ...


class _Block(NamedTuple):
    """A rank's keys and values, side by side in the rows that are sent."""

    key: Tensor
    value: Tensor

    def joined(self) -> Tensor:
        return torch.cat((self.key.flatten(1), self.value.flatten(1)), dim=1)

    def write(self, cache: LayerCache, slots: Tensor) -> None:
        ops.write_cache(self.key, self.value, *cache, slots)

    def like_it(self, rows: Tensor) -> "_Block":
        halves = rows.split([each.shape[1:].numel() for each in self], dim=1)
        return _Block(*(x.unflatten(1, own.shape[1:]) for x, own in zip(halves, self, strict=True)))


def _blank_parts(out: Tensor, *leading: int) -> tuple[Tensor, Tensor]:
    """Results of the width of `out`, and their log-sum-exps."""
    return out.new_empty((*leading, out.shape[2])), out.new_empty(leading, dtype=torch.float32)


class SplitAttention(NamedTuple):
    attend: Attend
    cache: LayerCache
    # Takes one rank's keys at a time. The layers share it.
    ring_cache: LayerCache | None
    inputs: SplitInputs

    def __call__(self, out: Tensor, query: Tensor, new: tuple[Tensor, Tensor] | None) -> None:
        """A layer that reads another's cache has no `new` keys and values."""
        if self.inputs.turns:
            assert new, "a model with such layers has no ring"
            return self._in_parts(out, query, _Block(*new))
        if new:
            self._write_all(_Block(*new))
        if self.inputs.spread.cache.size == 1:
            return self.attend(out, None, query, self.cache, self.inputs.lookup, True)
        return self._to_cached(out, None, query)

    def store(self, key: Tensor, value: Tensor) -> None:
        """Caches them, and attends to nothing."""
        own, turns = _Block(key, value), self.inputs.turns
        if not turns:
            return self._write_all(own)
        for block, turn in zip(self._round_the_ring(own), turns, strict=True):
            block.write(self.cache, turn.slots)
        return None

    def _write_all(self, own: _Block) -> None:
        ranks, slots = self.inputs.spread.rows, self.inputs.slots
        assert slots is not None
        everyones = own.like_it(ranks.gather_rows(own.joined())) if ranks.size > 1 else own
        everyones.write(self.cache, slots)

    def _round_the_ring(self, own: _Block) -> Iterator[_Block]:
        """Each rank's block in turn. While the caller works on one, the next is on its way."""
        ranks, block = self.inputs.spread.rows, own
        rows = own.joined() if ranks.size > 1 else own.key
        for _ in range(ranks.size - 1):
            ops.start_passing(rows, ranks.name)
            yield block
            rows = ops.pass_on(rows, ranks.name)
            block = own.like_it(rows)
        yield block

    def _in_parts(self, out: Tensor, query: Tensor, own: _Block) -> None:
        turns, ring_cache = self.inputs.turns, self.ring_cache
        assert ring_cache
        parts, sums = _blank_parts(out, out.shape[0], len(turns) + 1, out.shape[1])
        for nth, (block, turn) in enumerate(zip(self._round_the_ring(own), turns, strict=True)):
            block.write(self.cache, turn.slots)
            block.write(ring_cache, turn.ring_slots)
            self.attend(parts[:, nth], sums[:, nth], query, ring_cache, turn.lookup, nth == 0)
        # Last, since a request may hit the blocks that another fills in this very step.
        self._to_cached(parts[:, -1], sums[:, -1], query)
        ops.merge_attention(out, None, parts, sums)

    def _to_cached(self, out: Tensor, log_sum_exp: Tensor | None, query: Tensor) -> None:
        spread, lookup = self.inputs.spread, self.inputs.lookup
        size, name = spread.cache.size, spread.cache.name
        if size == 1:
            return self.attend(out, log_sum_exp, query, self.cache, lookup, False)
        heads = query.shape[1] * size // spread.row_senders
        asked = ops.all_gather(query.flatten(1), size, name).view(-1, heads, query.shape[2])
        answers = _blank_parts(out, asked.shape[0], heads)
        self.attend(*answers, asked, self.cache, lookup, False)
        parts, sums = (ops.all_to_all(x.view(out.shape[0], size, -1), name) for x in answers)
        return ops.merge_attention(out, log_sum_exp, parts.unflatten(2, out.shape[1:]), sums)
