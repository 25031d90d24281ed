"""Self-tests of DSA: the indexer's top-k, sparse attention and KV compression."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.kv_cache.spec import KVBlockShape, LayerRegion
from vllm_piton.selftest.compare import Bench, Outcome, Pair

_BLOCK_SIZE, _BLOCKS_PER_REQUEST = 32, 5
# Each token's request index, and the length of its context.
_REQUEST_INDICES, _LENGTHS = (0, 1, 1, 1, 2, 2, 0), (1, 31, 32, 33, 150, 160, 4)
# Loose, because a device may also quantize the queries, or leave the RoPE part unquantized.
_INT8_BOUND = 0.03


class _Context:
    """A device DSA cache and a reference one, filled alike through a shuffled block table."""

    def __init__(self, bench: Bench, head_sizes: tuple[int, int], int8: bool = False) -> None:
        shape = KVBlockShape(
            _BLOCK_SIZE, 1, *head_sizes, bench.dtype, True, "token" if int8 else None, True
        )
        num_blocks = 1 + 3 * _BLOCKS_PER_REQUEST
        page_size_bytes = bench.device.kv_cache.page_size_bytes(shape)
        table = 1 + torch.randperm(num_blocks - 1, generator=bench.generator).view(3, -1).int()
        self.metadata = torch.tensor(_REQUEST_INDICES).int(), torch.tensor(_LENGTHS).int(), table

        pool = bench.device.kv_cache.allocate(
            num_blocks * page_size_bytes, num_blocks, {"": LayerRegion(0, page_size_bytes, shape)}
        )
        dtype = torch.int8 if int8 else bench.dtype
        reference: list[Any] = [
            torch.zeros(num_blocks, _BLOCK_SIZE, 1, head_size, dtype=dtype) if head_size else None
            for head_size in head_sizes
        ]
        reference.append(torch.zeros(num_blocks, _BLOCK_SIZE, 1, 2) if int8 else None)
        self.cache = list(map(Pair, pool.layers[""].dsa_args, reference))

        slots = (table[:, :, None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE)).flatten()
        key, value = (bench.normal(len(slots) + 1, 1, head_size) for head_size in head_sizes)
        padded = torch.cat((slots, torch.tensor([-1])))
        bench.run(ops.write_dsa_cache, key, value if head_sizes[1] else None, *self.cache, padded)
        self.keys_by_token = key[:-1].view(3, -1, head_sizes[0])[list(_REQUEST_INDICES)].float()


def indexer_topk(
    bench: Bench, int8: bool = False, num_heads: int = 12, head_size: int = 128, top_k: int = 32
) -> Outcome:
    """Check the indexer by the scores of its top-k keys, since near ties may swap places."""
    context = _Context(bench, (head_size, 0), int8)
    query = bench.normal(len(_REQUEST_INDICES), num_heads, head_size)
    weights = bench.normal(len(_REQUEST_INDICES), num_heads)
    keys, _, scales = context.cache
    topk_indices = bench.run(
        ops.indexer_topk, query, weights, keys, scales, *context.metadata, top_k
    )
    scores = (weights[:, None].float() @ (query.float() @ context.keys_by_token.mT).relu())[:, 0]

    def scores_of(indices: Tensor) -> tuple[Tensor, Tensor]:
        picked = scores.gather(1, indices.cpu().long().clamp(min=0))
        absent = indices.cpu() < 0
        return picked.masked_fill(absent, 0).sort().values, absent.int()

    return bench.compare([Pair(*map(scores_of, topk_indices))], _INT8_BOUND * int8)


def _random_topk(bench: Bench, count: int, lengths: Sequence[int] = _LENGTHS) -> Tensor:
    topk_indices = torch.full((len(lengths), count), -1, dtype=torch.int32)
    for indices, length in zip(topk_indices, lengths, strict=True):
        indices[:length] = torch.randperm(length, generator=bench.generator)[:count]
    return topk_indices


def expand_pools(bench: Bench, num_pools: int = 8, pool_size: int = 4) -> Outcome:
    """Check the entries of random pools, in contexts with fewer and with more than `num_pools`."""
    pools = _random_topk(bench, num_pools, [length // pool_size for length in _LENGTHS])
    lengths = torch.tensor(_LENGTHS).int()
    return bench.compare([bench.run(ops.expand_pools, pools, lengths, pool_size)])


def topk_attention(
    bench: Bench, int8: bool = False, num_heads: int = 6, head_sizes: tuple[int, int] = (512, 64)
) -> Outcome:
    """Check sparse MLA attention to random top-k indices."""
    context = _Context(bench, head_sizes, int8)
    query, rotary = (
        bench.normal(len(_REQUEST_INDICES), num_heads, head_size) for head_size in head_sizes
    )
    out, where = bench.both(torch.zeros_like(query)), (*context.cache, *context.metadata)
    options = _random_topk(bench, 32), 0, 0, 1, 1, sum(head_sizes) ** -0.5, None
    bench.run(ops.dsa_attention, out, None, query, rotary, *where, *options)
    return bench.compare([out], _INT8_BOUND * int8)


def partial_attention(
    bench: Bench, int8: bool = False, num_heads: int = 4, head_size: int = 128
) -> Outcome:
    """Check outputs and log-sum-exps for a window with sinks, all entries, and a DCP shard."""
    context = _Context(bench, (head_size, 0), int8)
    query = bench.normal(len(_REQUEST_INDICES), num_heads, head_size)
    results = []
    for topk_indices, window, shard, sinks in (
        (None, 40, (0, 1, 1), bench.normal(num_heads).float()),
        (None, 0, (0, 1, 1), None),
        (_random_topk(bench, 20), 0, (1, 2, 4), None),
    ):
        out, lse = bench.both(torch.zeros_like(query)), bench.both(torch.zeros(query.shape[:2]))
        where = *context.cache, *context.metadata, topk_indices, window, *shard
        bench.run(ops.dsa_attention, out, lse, query, None, *where, head_size**-0.5, sinks)
        results += [out, Pair(*(x.clamp(min=-10) for x in lse))]
    return bench.compare(results, _INT8_BOUND * int8)


def compress_kv(bench: Bench, head_size: int = 64) -> Outcome:
    """Check KV compression, with and without overlapping windows."""
    results = []
    for ratio, overlap in ((4, 2), (32, 1)):
        context = _Context(bench, (2 * overlap * head_size, 0))
        out = bench.both(bench.normal(len(_REQUEST_INDICES), head_size))
        bias = bench.normal(ratio, overlap * head_size).float()
        bench.run(ops.compress_kv, out, context.cache[0], *context.metadata, bias)
        results.append(out)
    return bench.compare(results)
