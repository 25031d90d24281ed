"""Checks of the operators that pick entries from a cache."""

from typing import Any

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.kv_cache.spec import PageShape, Region
from vllm_piton.selftest.compare import Bench, Outcome, Pair

_BLOCK, _BLOCKS_EACH = 32, 5
# Each row's request, and how many entries it has.
_OWNERS, _LENGTHS = (0, 1, 1, 1, 2, 2, 0), (1, 31, 32, 33, 150, 160, 4)
# A device may round the queries too, or leave the rotary parts unrounded.
_INT8 = 0.03


class _Entries:
    """A cache on the device and one for the references, with the same scattered blocks."""

    def __init__(self, bench: Bench, widths: tuple[int, int], int8: bool = False) -> None:
        shape = PageShape(_BLOCK, 1, *widths, bench.dtype, True, "token" if int8 else None, True)
        blocks, page = 1 + 3 * _BLOCKS_EACH, bench.device.kv_cache.page_size_bytes(shape)
        table = 1 + torch.randperm(blocks - 1, generator=bench.generator).view(3, -1).int()
        self.looks = torch.tensor(_OWNERS).int(), torch.tensor(_LENGTHS).int(), table

        pool = bench.device.kv_cache.allocate(blocks * page, blocks, {"": Region(0, page, shape)})
        dtype = torch.int8 if int8 else bench.dtype
        plain: list[Any] = [
            torch.zeros(blocks, _BLOCK, 1, width, dtype=dtype) if width else None
            for width in widths
        ]
        plain.append(torch.zeros(blocks, _BLOCK, 1, 2) if int8 else None)
        self.cache = list(map(Pair, pool.layers[""].picked, plain))

        slots = (table[:, :, None] * _BLOCK + torch.arange(_BLOCK)).flatten()
        key, value = (bench.normal(len(slots) + 1, 1, width) for width in widths)
        padded = torch.cat((slots, torch.tensor([-1])))
        bench.run(ops.write_rows, key, value if widths[1] else None, *self.cache, padded)
        self.keys_by_row = key[:-1].view(3, -1, widths[0])[list(_OWNERS)].float()


def choose_keys(
    bench: Bench, int8: bool = False, heads: int = 12, width: int = 128, top_k: int = 32
) -> Outcome:
    """By the scores of the chosen keys, since near ones may change places."""
    entries = _Entries(bench, (width, 0), int8)
    query, weights = bench.normal(len(_OWNERS), heads, width), bench.normal(len(_OWNERS), heads)
    keys, _, scales = entries.cache
    chosen = bench.run(ops.choose_keys, query, weights, keys, scales, *entries.looks, top_k)
    scores = (weights[:, None].float() @ (query.float() @ entries.keys_by_row.mT).relu())[:, 0]

    def scores_of(own: Tensor) -> tuple[Tensor, Tensor]:
        picked = scores.gather(1, own.cpu().long().clamp(min=0))
        absent = own.cpu() < 0
        return picked.masked_fill(absent, 0).sort().values, absent.int()

    return bench.compare([Pair(*map(scores_of, chosen))], _INT8 * int8)


def _some_entries(bench: Bench, count: int) -> Tensor:
    chosen = torch.full((len(_LENGTHS), count), -1, dtype=torch.int32)
    for own, length in zip(chosen, _LENGTHS, strict=True):
        own[:length] = torch.randperm(length, generator=bench.generator)[:count]
    return chosen


def attend_to_chosen(
    bench: Bench, int8: bool = False, heads: int = 6, widths: tuple[int, int] = (512, 64)
) -> Outcome:
    entries = _Entries(bench, widths, int8)
    query, rotary = (bench.normal(len(_OWNERS), heads, width) for width in widths)
    out, where = bench.both(torch.zeros_like(query)), (*entries.cache, *entries.looks)
    options = _some_entries(bench, 32), 0, 0, 1, 1, sum(widths) ** -0.5, None
    bench.run(ops.sparse_attention, out, None, query, rotary, *where, *options)
    return bench.compare([out], _INT8 * int8)


def attend_in_parts(bench: Bench, int8: bool = False, heads: int = 4, width: int = 128) -> Outcome:
    """To a window with sinks, to all entries, and to one rank's share of those chosen."""
    entries, query = _Entries(bench, (width, 0), int8), bench.normal(len(_OWNERS), heads, width)
    results = []
    for chosen, window, shard, sinks in (
        (None, 40, (0, 1, 1), bench.normal(heads).float()),
        (None, 0, (0, 1, 1), None),
        (_some_entries(bench, 20), 0, (1, 2, 4), None),
    ):
        out, sums = bench.both(torch.zeros_like(query)), bench.both(torch.zeros(query.shape[:2]))
        where = *entries.cache, *entries.looks, chosen, window, *shard
        bench.run(ops.sparse_attention, out, sums, query, None, *where, width**-0.5, sinks)
        results += [out, Pair(*(each.clamp(min=-10) for each in sums))]
    return bench.compare(results, _INT8 * int8)


def compress(bench: Bench, width: int = 64) -> Outcome:
    results = []
    for ratio, turns in ((4, 2), (32, 1)):
        entries = _Entries(bench, (2 * turns * width, 0))
        out = bench.both(bench.normal(len(_OWNERS), width))
        bias = bench.normal(ratio, turns * width).float()
        bench.run(ops.compress, out, entries.cache[0], *entries.looks, bias)
        results.append(out)
    return bench.compare(results)
