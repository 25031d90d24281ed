"""Checks of the operators on the cache. Each writes a context, and then attends to it."""

from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.kv_cache.spec import KVBlockShape, LayerRegion
from vllm_piton.selftest.compare import Bench, Outcome, Pair, on_host

# Each request's rows and length: a step that decodes, and one that also has prompts.
STEPS = (
    ((1, 1), (1, 128), (1, 129), (1, 300)),
    ((1, 200), (1, 7), (70, 290), (3, 130), (40, 40), (1, 256)),
)
_BLOCK_SIZE, _BLOCKS_PER_REQUEST = 128, 3


class _Context:
    """A cache on the device and one for the references, with the same scattered blocks."""

    def __init__(self, bench: Bench, shape: KVBlockShape, step: Any) -> None:
        rows, lengths = zip(*step, strict=True)
        self.num_tokens, blocks = sum(rows), 1 + len(step) * _BLOCKS_PER_REQUEST
        table = 1 + torch.randperm(blocks - 1, generator=bench.generator).view(len(step), -1)
        starts, seq_lens = (torch.tensor(each).int() for each in ([0, *accumulate(rows)], lengths))
        self.requests = on_host(starts), on_host(seq_lens), table.int()

        page = bench.device.kv_cache.page_size_bytes(shape)
        pool = bench.device.kv_cache.allocate(
            blocks * page, blocks, {"": LayerRegion(0, page, shape)}
        )
        entries, widths = (
            (blocks, _BLOCK_SIZE, shape.num_heads),
            (shape.head_size, shape.head_size_v),
        )
        plain: list[Any] = [
            torch.zeros(*entries, width, dtype=torch.int8 if shape.scaled_by else shape.dtype)
            for width in widths
        ]
        plain.append(torch.zeros(*entries, 2) if shape.scaled_by == "token" else None)
        self.cache: list[Any] = [*map(Pair, pool.layers[""][:3], plain), None]
        if shape.scaled_by == "channel":
            spread = torch.rand(2, shape.num_heads, sum(widths), generator=bench.generator)
            self.cache[-1] = torch.stack((0.03 + spread[0] / 100, (spread[1] * 16 - 8).round()))

        every = (table[:, :, None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE)).flatten(1)
        # The last row is padding.
        self.slots = torch.cat(
            [*(own[:n] for own, n in zip(every, lengths, strict=True)), torch.tensor([-1])]
        )
        self.keys, self.values = (bench.normal(len(self.slots), shape.num_heads, n) for n in widths)


def paged_attention(
    bench: Bench,
    heads: int = 4,
    kv_heads: int = 2,
    width: int = 128,
    window: int = 0,
    scaled_by: Literal["token", "channel"] | None = None,
    sinks: bool = False,
    soft_cap: float = 0.0,
) -> Outcome:
    results = []
    for step in STEPS:
        shape = KVBlockShape(_BLOCK_SIZE, kv_heads, width, width, bench.dtype, scaled_by=scaled_by)
        context = _Context(bench, shape, step)
        bench.run(ops.write_kv_cache, context.keys, context.values, *context.cache, context.slots)
        query = bench.normal(context.num_tokens, heads, width)
        out = bench.both(torch.zeros_like(query))
        sums = bench.both(torch.zeros(query.shape[:2])) if sinks else None
        options = 1.5 * width**-0.5, window, soft_cap, bench.normal(heads) + 3 if sinks else None
        bench.run(
            ops.paged_attention,
            out,
            sums,
            query,
            *context.cache,
            *context.requests,
            *options,
            None,
            True,
        )
        results += [out, sums] if sums else [out]
    return bench.compare(results)


def dense_attention(
    bench: Bench, heads: int = 4, kv_heads: int = 4, width: int = 32, window: int = 0
) -> Outcome:
    starts = torch.tensor([0, *accumulate((1, 7, 300, 33, 1))]).int()
    given = [bench.normal(int(starts[-1]), count, width) for count in (heads, kv_heads, kv_heads)]
    out = bench.both(torch.zeros_like(given[0]))
    bench.run(ops.dense_attention, out, *given, on_host(starts), 1.5 * width**-0.5, window)
    return bench.compare([out])


def _cos_sin_cache(bench: Bench, turned: int) -> Tensor:
    angles = torch.rand(50, turned // 2, generator=bench.generator) * 6
    return torch.cat((angles.cos(), angles.sin()), dim=-1).to(bench.dtype)


def rotary(bench: Bench) -> Outcome:
    results, positions = [], torch.tensor([0, 49, 3, 3, 17])
    for width, turned, interleaved in ((128, 128, False), (128, 64, True), (80, 20, False)):
        query, key = bench.normal(5, 4, width), bench.normal(5, 2, width)
        results.append(
            bench.run(ops.rotary, query, key, positions, _cos_sin_cache(bench, turned), interleaved)
        )
    return bench.compare(results)


def rope_write_kv_cache(bench: Bench) -> Outcome:
    context = _Context(bench, KVBlockShape(_BLOCK_SIZE, 2, 128, 128, bench.dtype), STEPS[0])
    count = len(context.slots)
    turning = torch.arange(count) % 50, _cos_sin_cache(bench, 128), False
    writing = context.values, *context.cache, context.slots
    turned = bench.run(
        ops.rope_write_kv_cache, bench.normal(count, 4, 128), context.keys, *turning, *writing
    )
    query = bench.normal(context.num_tokens, 4, 128)
    out, options = bench.both(torch.zeros_like(query)), (0.1, 0, 0.0, None, None, True)
    bench.run(ops.paged_attention, out, None, query, *context.cache, *context.requests, *options)
    return bench.compare([turned, out])


def _mla_shape(bench: Bench, latent: int) -> KVBlockShape:
    return KVBlockShape(_BLOCK_SIZE, 1, latent, 64, bench.dtype, is_mla=True)


def _stacks(bench: Bench, heads: int, latent: int, plain: int, value: int) -> list[Pair]:
    key_up, value_up = (bench.normal(heads, n, latent, scale=latent**-0.5) for n in (plain, value))
    stacks = key_up.mT.contiguous(), key_up, value_up
    return [bench.weight(stack.clone(), WeightRole.PER_HEAD) for stack in stacks]


def latent_attention(
    bench: Bench, heads: int = 4, latent: int = 512, plain: int = 128, value: int = 128
) -> Outcome:
    weights, results = _stacks(bench, heads, latent, plain, value), []
    for step in STEPS:
        context = _Context(bench, _mla_shape(bench, latent), step)
        bench.run(ops.write_kv_cache, context.keys, context.values, *context.cache, context.slots)
        queries = (bench.normal(context.num_tokens, heads, width) for width in (plain, 64))
        out = bench.both(torch.zeros(context.num_tokens, heads, value, dtype=bench.dtype))
        inputs = *queries, *context.cache, *context.requests, *weights
        bench.run(ops.mla_attention, out, None, *inputs, latent, 0.1, 32, True)
        results.append(out)
    return bench.compare(results)


def partial_attention(bench: Bench, latent: bool = False) -> Outcome:
    """Unmasked, as context parallelism calls it: to all of the keys, to none, and to a few."""
    shape = KVBlockShape(_BLOCK_SIZE, 2, 128, 128, bench.dtype)
    context = _Context(bench, _mla_shape(bench, 512) if latent else shape, STEPS[1])
    bench.run(ops.write_kv_cache, context.keys, context.values, *context.cache, context.slots)
    starts, (lengths, _), table = context.requests
    queries = [bench.normal(context.num_tokens, 4, width) for width in (128, 64)[: 1 + latent]]
    operator: ops.Operator[..., None] = ops.mla_attention if latent else ops.paged_attention
    options = (
        (*_stacks(bench, 4, 512, 128, 128), 512, 0.1, 32) if latent else (0.1, 0, 0.0, None, None)
    )

    results = bench.both(torch.zeros(context.num_tokens, 3, 4, 128, dtype=bench.dtype))
    sums = bench.both(torch.zeros(context.num_tokens, 3, 4))
    for part, own in enumerate((lengths, lengths * 0, lengths % 3)):
        outs = (Pair(*(x[:, part] for x in pair)) for pair in (results, sums))
        inputs = *queries, *context.cache, starts, on_host(own), table
        bench.run(operator, *outs, *inputs, *options, False)
    merged = [bench.both(pair.for_reference[:, 0] * 0) for pair in (results, sums)]
    bench.run(ops.merge_attention, *merged, results, sums)
    return bench.compare(merged)
