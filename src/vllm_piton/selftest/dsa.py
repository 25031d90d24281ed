"""Checks of the operators that pick entries from a cache."""

from typing import Any

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.kv_cache.spec import KVBlockShape, LayerRegion
from vllm_piton.selftest.compare import Bench, Outcome, Pair

_BLOCK_SIZE, _BLOCKS_PER_REQUEST = 32, 5
# Each row's request, and how many entries it has.
_REQUEST_INDICES, _LENGTHS = (0, 1, 1, 1, 2, 2, 0), (1, 31, 32, 33, 150, 160, 4)
# A device may round the queries too, or leave the rotary parts unrounded.
_INT8_BOUND = 0.03


class _Context:
    """A cache on the device and one for the references, with the same scattered blocks."""

    def __init__(self, bench: Bench, widths: tuple[int, int], int8: bool = False) -> None:
        shape = KVBlockShape(
            _BLOCK_SIZE, 1, *widths, bench.dtype, True, "token" if int8 else None, True
        )
        blocks, page = 1 + 3 * _BLOCKS_PER_REQUEST, bench.device.kv_cache.page_size_bytes(shape)
        table = 1 + torch.randperm(blocks - 1, generator=bench.generator).view(3, -1).int()
        self.metadata = torch.tensor(_REQUEST_INDICES).int(), torch.tensor(_LENGTHS).int(), table

        pool = bench.device.kv_cache.allocate(
            blocks * page, blocks, {"": LayerRegion(0, page, shape)}
        )
        dtype = torch.int8 if int8 else bench.dtype
        plain: list[Any] = [
            torch.zeros(blocks, _BLOCK_SIZE, 1, width, dtype=dtype) if width else None
            for width in widths
        ]
        plain.append(torch.zeros(blocks, _BLOCK_SIZE, 1, 2) if int8 else None)
        self.cache = list(map(Pair, pool.layers[""].dsa_args, plain))

        slots = (table[:, :, None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE)).flatten()
        key, value = (bench.normal(len(slots) + 1, 1, width) for width in widths)
        padded = torch.cat((slots, torch.tensor([-1])))
        bench.run(ops.write_dsa_cache, key, value if widths[1] else None, *self.cache, padded)
        self.keys_by_token = key[:-1].view(3, -1, widths[0])[list(_REQUEST_INDICES)].float()


def indexer_topk(
    bench: Bench, int8: bool = False, heads: int = 12, width: int = 128, top_k: int = 32
) -> Outcome:
    """By the scores of the chosen keys, since near ones may change places."""
    entries = _Context(bench, (width, 0), int8)
    query, weights = (
        bench.normal(len(_REQUEST_INDICES), heads, width),
        bench.normal(len(_REQUEST_INDICES), heads),
    )
    keys, _, scales = entries.cache
    chosen = bench.run(ops.indexer_topk, query, weights, keys, scales, *entries.metadata, top_k)
    scores = (weights[:, None].float() @ (query.float() @ entries.keys_by_token.mT).relu())[:, 0]

    def scores_of(own: Tensor) -> tuple[Tensor, Tensor]:
        picked = scores.gather(1, own.cpu().long().clamp(min=0))
        absent = own.cpu() < 0
        return picked.masked_fill(absent, 0).sort().values, absent.int()

    return bench.compare([Pair(*map(scores_of, chosen))], _INT8_BOUND * int8)


def _random_topk(bench: Bench, count: int) -> Tensor:
    chosen = torch.full((len(_LENGTHS), count), -1, dtype=torch.int32)
    for own, length in zip(chosen, _LENGTHS, strict=True):
        own[:length] = torch.randperm(length, generator=bench.generator)[:count]
    return chosen


def topk_attention(
    bench: Bench, int8: bool = False, heads: int = 6, widths: tuple[int, int] = (512, 64)
) -> Outcome:
    entries = _Context(bench, widths, int8)
    query, rotary = (bench.normal(len(_REQUEST_INDICES), heads, width) for width in widths)
    out, where = bench.both(torch.zeros_like(query)), (*entries.cache, *entries.metadata)
    options = _random_topk(bench, 32), 0, 0, 1, 1, sum(widths) ** -0.5, None
    bench.run(ops.dsa_attention, out, None, query, rotary, *where, *options)
    return bench.compare([out], _INT8_BOUND * int8)


def partial_attention(
    bench: Bench, int8: bool = False, heads: int = 4, width: int = 128
) -> Outcome:
    """To a window with sinks, to all entries, and to one rank's share of those chosen."""
    entries, query = (
        _Context(bench, (width, 0), int8),
        bench.normal(len(_REQUEST_INDICES), heads, width),
    )
    results = []
    for chosen, window, shard, sinks in (
        (None, 40, (0, 1, 1), bench.normal(heads).float()),
        (None, 0, (0, 1, 1), None),
        (_random_topk(bench, 20), 0, (1, 2, 4), None),
    ):
        out, sums = bench.both(torch.zeros_like(query)), bench.both(torch.zeros(query.shape[:2]))
        where = *entries.cache, *entries.metadata, chosen, window, *shard
        bench.run(ops.dsa_attention, out, sums, query, None, *where, width**-0.5, sinks)
        results += [out, Pair(*(each.clamp(min=-10) for each in sums))]
    return bench.compare(results, _INT8_BOUND * int8)


def compress(bench: Bench, width: int = 64) -> Outcome:
    results = []
    for ratio, turns in ((4, 2), (32, 1)):
        entries = _Context(bench, (2 * turns * width, 0))
        out = bench.both(bench.normal(len(_REQUEST_INDICES), width))
        bias = bench.normal(ratio, turns * width).float()
        bench.run(ops.compress_kv, out, entries.cache[0], *entries.metadata, bias)
        results.append(out)
    return bench.compare(results)
