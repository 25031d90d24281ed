"""Attention under context parallelism: ring attention for PCP, and a sharded KV cache for DCP.

A prefill token attends to two kinds of keys. This step's K and V travel around the ring. Those of
earlier steps stay in their KV cache shard, and the queries are sent there. So communication is
proportional to the step's tokens whatever the context length, and one graph serves all steps.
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
    """A layer's attention on one rank. It writes `out`, and `log_sum_exp` if that is given."""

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
    """One rank's keys and values, each [num_tokens, num_kv_heads, head_size]."""

    key: Tensor
    value: Tensor

    def joined(self) -> Tensor:
        """Concatenate K and V per token, so that one collective sends both."""
        return torch.cat((self.key.flatten(1), self.value.flatten(1)), dim=1)

    def write(self, cache: LayerKVCache, slots: Tensor) -> None:
        ops.write_kv_cache(self.key, self.value, *cache, slots)

    def split_like(self, joined: Tensor) -> "_KVPair":
        """Undo `joined`, with the head shapes of this pair."""
        halves = joined.split([tensor.shape[1:].numel() for tensor in self], dim=1)
        return _KVPair(
            *(x.unflatten(1, template.shape[1:]) for x, template in zip(halves, self, strict=True))
        )


def _empty_partials(out: Tensor, *leading: int) -> tuple[Tensor, Tensor]:
    """Allocate partial outputs with the head size of `out`, and their float32 log-sum-exps."""
    return out.new_empty((*leading, out.shape[2])), out.new_empty(leading, dtype=torch.float32)


class ContextParallelAttention(NamedTuple):
    """A callable that writes one layer's KV and runs its attention for a step, under PCP or DCP."""

    attend: AttentionFn
    cache: LayerKVCache
    # A scratch KV cache for one rank's K and V at a time. All layers share it.
    ring_cache: LayerKVCache | None
    inputs: ContextParallelInputs

    def __call__(self, out: Tensor, query: Tensor, new: tuple[Tensor, Tensor] | None) -> None:
        """Cache the `new` K and V, attend, and write `out` [num_tokens, num_heads, head_size].

        `new` is None for a layer that shares another layer's KV cache.
        """
        if self.inputs.ring_steps:
            assert new, "a model with KV sharing does not use ring attention"
            return self._ring_attention(out, query, _KVPair(*new))
        if new:
            self._write_all(_KVPair(*new))
        if self.inputs.context_parallel.dcp_group.size == 1:
            return self.attend(out, None, query, self.cache, self.inputs.lookup, True)
        return self._attend_to_cache(out, None, query)

    def store(self, key: Tensor, value: Tensor) -> None:
        """Write K and V to the KV cache of every rank that needs them, without attending."""
        local, ring_steps = _KVPair(key, value), self.inputs.ring_steps
        if not ring_steps:
            return self._write_all(local)
        for kv, ring_step in zip(self._ring_kv(local), ring_steps, strict=True):
            kv.write(self.cache, ring_step.slots)
        return None

    def _write_all(self, local: _KVPair) -> None:
        pcp_group, slots = self.inputs.context_parallel.pcp_group, self.inputs.slots
        assert slots is not None
        gathered = (
            local.split_like(pcp_group.all_gather_tokens(local.joined()))
            if pcp_group.size > 1
            else local
        )
        gathered.write(self.cache, slots)

    def _ring_kv(self, local: _KVPair) -> Iterator[_KVPair]:
        """Yield each PCP rank's K and V. The next transfer overlaps with the caller's work."""
        pcp_group, kv = self.inputs.context_parallel.pcp_group, local
        buffer = local.joined() if pcp_group.size > 1 else local.key
        for _ in range(pcp_group.size - 1):
            ops.start_ring_shift(buffer, pcp_group.name)
            yield kv
            buffer = ops.ring_shift(buffer, pcp_group.name)
            kv = local.split_like(buffer)
        yield kv

    def _ring_attention(self, out: Tensor, query: Tensor, local: _KVPair) -> None:
        ring_steps, ring_cache = self.inputs.ring_steps, self.ring_cache
        assert ring_cache
        parts, lses = _empty_partials(out, out.shape[0], len(ring_steps) + 1, out.shape[1])
        for index, (kv, ring_step) in enumerate(zip(self._ring_kv(local), ring_steps, strict=True)):
            kv.write(self.cache, ring_step.slots)
            kv.write(ring_cache, ring_step.ring_slots)
            self.attend(
                parts[:, index], lses[:, index], query, ring_cache, ring_step.lookup, index == 0
            )
        # Last, because a request may have a prefix hit on blocks that another fills in this step.
        self._attend_to_cache(parts[:, -1], lses[:, -1], query)
        ops.merge_attention(out, None, parts, lses)

    def _attend_to_cache(self, out: Tensor, log_sum_exp: Tensor | None, query: Tensor) -> None:
        """Attend to the KV cache. Under DCP, all-gather the queries and merge the partials."""
        context_parallel, lookup = self.inputs.context_parallel, self.inputs.lookup
        dcp_size, name = context_parallel.dcp_group.size, context_parallel.dcp_group.name
        if dcp_size == 1:
            return self.attend(out, log_sum_exp, query, self.cache, lookup, False)
        num_heads = query.shape[1] * dcp_size // context_parallel.num_query_ranks
        all_queries = ops.all_gather(query.flatten(1), dcp_size, name).view(
            -1, num_heads, query.shape[2]
        )
        partials = _empty_partials(out, all_queries.shape[0], num_heads)
        self.attend(*partials, all_queries, self.cache, lookup, False)
        parts, lses = (ops.all_to_all(x.view(out.shape[0], dcp_size, -1), name) for x in partials)
        return ops.merge_attention(out, log_sum_exp, parts.unflatten(2, out.shape[1:]), lses)
