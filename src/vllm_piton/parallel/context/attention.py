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
from vllm_piton.batch.inputs import PagedLookup
from vllm_piton.kv_cache.spec import LayerKVCache
from vllm_piton.parallel.context.inputs import ContextParallelInputs


class AttentionFn(Protocol):
    def __call__(
        self,
        out: Tensor,
        log_sum_exp: Tensor | None,
        query: Tensor,
        cache: LayerKVCache,
        lookup: PagedLookup,
        causal: bool,
    ) -> None: ...


class _KVPair(NamedTuple):
    """A rank's keys and values, side by side in the rows that are sent."""

    key: Tensor
    value: Tensor

    def joined(self) -> Tensor:
        return torch.cat((self.key.flatten(1), self.value.flatten(1)), dim=1)

    def write(self, cache: LayerKVCache, slots: Tensor) -> None:
        ops.write_kv_cache(self.key, self.value, *cache, slots)

    def split_like(self, rows: Tensor) -> "_KVPair":
        halves = rows.split([each.shape[1:].numel() for each in self], dim=1)
        return _KVPair(
            *(x.unflatten(1, own.shape[1:]) for x, own in zip(halves, self, strict=True))
        )


def _empty_partials(out: Tensor, *leading: int) -> tuple[Tensor, Tensor]:
    """Results of the width of `out`, and their log-sum-exps."""
    return out.new_empty((*leading, out.shape[2])), out.new_empty(leading, dtype=torch.float32)


class ContextParallelAttention(NamedTuple):
    attend: AttentionFn
    cache: LayerKVCache
    # Takes one rank's keys at a time. The layers share it.
    ring_cache: LayerKVCache | None
    inputs: ContextParallelInputs

    def __call__(self, out: Tensor, query: Tensor, new: tuple[Tensor, Tensor] | None) -> None:
        """A layer that reads another's cache has no `new` keys and values."""
        if self.inputs.ring_steps:
            assert new, "a model with such layers has no ring"
            return self._ring_attention(out, query, _KVPair(*new))
        if new:
            self._write_all(_KVPair(*new))
        if self.inputs.context_parallel.dcp_group.size == 1:
            return self.attend(out, None, query, self.cache, self.inputs.lookup, True)
        return self._attend_to_cache(out, None, query)

    def store(self, key: Tensor, value: Tensor) -> None:
        """Caches them, and attends to nothing."""
        own, turns = _KVPair(key, value), self.inputs.ring_steps
        if not turns:
            return self._write_all(own)
        for block, turn in zip(self._ring_kv(own), turns, strict=True):
            block.write(self.cache, turn.slots)
        return None

    def _write_all(self, own: _KVPair) -> None:
        ranks, slots = self.inputs.context_parallel.pcp_group, self.inputs.slots
        assert slots is not None
        everyones = own.split_like(ranks.all_gather_tokens(own.joined())) if ranks.size > 1 else own
        everyones.write(self.cache, slots)

    def _ring_kv(self, own: _KVPair) -> Iterator[_KVPair]:
        """Each rank's block in turn. While the caller works on one, the next is on its way."""
        ranks, block = self.inputs.context_parallel.pcp_group, own
        rows = own.joined() if ranks.size > 1 else own.key
        for _ in range(ranks.size - 1):
            ops.start_ring_shift(rows, ranks.name)
            yield block
            rows = ops.ring_shift(rows, ranks.name)
            block = own.split_like(rows)
        yield block

    def _ring_attention(self, out: Tensor, query: Tensor, own: _KVPair) -> None:
        turns, ring_cache = self.inputs.ring_steps, self.ring_cache
        assert ring_cache
        parts, sums = _empty_partials(out, out.shape[0], len(turns) + 1, out.shape[1])
        for nth, (block, turn) in enumerate(zip(self._ring_kv(own), turns, strict=True)):
            block.write(self.cache, turn.slots)
            block.write(ring_cache, turn.ring_slots)
            self.attend(parts[:, nth], sums[:, nth], query, ring_cache, turn.lookup, nth == 0)
        # Last, since a request may hit the blocks that another fills in this very step.
        self._attend_to_cache(parts[:, -1], sums[:, -1], query)
        ops.merge_attention(out, None, parts, sums)

    def _attend_to_cache(self, out: Tensor, log_sum_exp: Tensor | None, query: Tensor) -> None:
        spread, lookup = self.inputs.context_parallel, self.inputs.lookup
        size, name = spread.dcp_group.size, spread.dcp_group.name
        if size == 1:
            return self.attend(out, log_sum_exp, query, self.cache, lookup, False)
        heads = query.shape[1] * size // spread.num_query_ranks
        asked = ops.all_gather(query.flatten(1), size, name).view(-1, heads, query.shape[2])
        answers = _empty_partials(out, asked.shape[0], heads)
        self.attend(*answers, asked, self.cache, lookup, False)
        parts, sums = (ops.all_to_all(x.view(out.shape[0], size, -1), name) for x in answers)
        return ops.merge_attention(out, log_sum_exp, parts.unflatten(2, out.shape[1:]), sums)
