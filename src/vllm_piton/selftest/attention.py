"""Self-tests of RoPE, KV cache writes, paged attention, MLA and encoder attention."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.kv_cache.spec import KVBlockShape, LayerRegion
from vllm_piton.selftest.compare import Bench, Outcome, Pair, on_host

# (query_len, seq_len) of each request, for a decode step and for a mixed prefill step.
STEPS = (
    ((1, 1), (1, 128), (1, 129), (1, 300)),
    ((1, 200), (1, 7), (70, 290), (3, 130), (40, 40), (1, 256)),
)
# Consecutive prompts, which a device may put into one call. Some continue a cached prefix.
PROMPTS = (((70, 290), (40, 40), (130, 130), (17, 300), (280, 280)),)
Steps = Sequence[Sequence[tuple[int, int]]]
BLOCK_SIZE, _BLOCKS_PER_REQUEST = 128, 3


class KVContext:
    """A device KV cache and a reference one, with the same shuffled block table."""

    def __init__(self, bench: Bench, shape: KVBlockShape, step: Any) -> None:
        query_lens, lengths = zip(*step, strict=True)
        self.num_tokens, num_blocks = sum(query_lens), 1 + len(step) * _BLOCKS_PER_REQUEST
        table = 1 + torch.randperm(num_blocks - 1, generator=bench.generator).view(len(step), -1)
        starts, seq_lens = (
            torch.tensor(values).int() for values in ([0, *accumulate(query_lens)], lengths)
        )
        self.requests = on_host(starts), on_host(seq_lens), table.int()

        page_size_bytes = bench.device.kv_cache.page_size_bytes(shape)
        pool = bench.device.kv_cache.allocate(
            num_blocks * page_size_bytes, num_blocks, {"": LayerRegion(0, page_size_bytes, shape)}
        )
        entries = (num_blocks, BLOCK_SIZE, shape.num_heads)
        head_sizes = (shape.head_size, shape.head_size_v)
        reference: list[Any] = [
            torch.zeros(*entries, head_size, dtype=shape.stored_dtype) for head_size in head_sizes
        ]
        reference.append(torch.zeros(*entries, 2) if shape.scaled_by == "token" else None)
        self.cache: list[Any] = [*map(Pair, pool.layers[""][:3], reference), None]
        if shape.scaled_by == "channel":
            noise = torch.rand(2, shape.num_heads, sum(head_sizes), generator=bench.generator)
            self.cache[-1] = torch.stack((0.03 + noise[0] / 100, (noise[1] * 16 - 8).round()))

        slots = (table[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten(1)
        # The last token is padding.
        self.slots = torch.cat(
            [
                *(request_slots[:n] for request_slots, n in zip(slots, lengths, strict=True)),
                torch.tensor([-1]),
            ]
        )
        self.keys, self.values = (
            bench.normal(len(self.slots), shape.num_heads, n) for n in head_sizes
        )


def paged_attention(
    bench: Bench,
    num_heads: int = 4,
    num_kv_heads: int = 2,
    head_size: int = 128,
    window: int = 0,
    scaled_by: Literal["token", "channel"] | None = None,
    sinks: bool = False,
    soft_cap: float = 0.0,
    steps: Steps = STEPS,
    causal: bool = True,
) -> Outcome:
    """Write a random context to the KV cache, and check attention to it in each step."""
    results = []
    for step in steps:
        shape = KVBlockShape(
            BLOCK_SIZE, num_kv_heads, head_size, head_size, bench.dtype, scaled_by=scaled_by
        )
        context = KVContext(bench, shape, step)
        bench.run(ops.write_kv_cache, context.keys, context.values, *context.cache, context.slots)
        query = bench.normal(context.num_tokens, num_heads, head_size)
        out = bench.both(torch.zeros_like(query))
        lse = bench.both(torch.zeros(query.shape[:2])) if sinks else None
        options = (
            1.5 * head_size**-0.5,
            window,
            soft_cap,
            bench.normal(num_heads) + 3 if sinks else None,
        )
        bench.run(
            ops.paged_attention,
            out,
            lse,
            query,
            *context.cache,
            *context.requests,
            *options,
            None,
            causal,
        )
        results += [out, lse] if lse else [out]
    return bench.compare(results)


def dense_attention(
    bench: Bench, num_heads: int = 4, num_kv_heads: int = 4, head_size: int = 32, window: int = 0
) -> Outcome:
    """Check bidirectional encoder attention on requests of mixed lengths."""
    starts = torch.tensor([0, *accumulate((1, 7, 300, 33, 1))]).int()
    qkv = [
        bench.normal(int(starts[-1]), count, head_size)
        for count in (num_heads, num_kv_heads, num_kv_heads)
    ]
    out = bench.both(torch.zeros_like(qkv[0]))
    bench.run(ops.dense_attention, out, *qkv, on_host(starts), 1.5 * head_size**-0.5, window)
    return bench.compare([out])


def cos_sin_cache(bench: Bench, rotary_dim: int) -> Tensor:
    """Return a RoPE table of random angles for 50 positions."""
    angles = torch.rand(50, rotary_dim // 2, generator=bench.generator) * 6
    return torch.cat((angles.cos(), angles.sin()), dim=-1).to(bench.dtype)


def rotary(bench: Bench) -> Outcome:
    """Check RoPE: full and partial, NeoX-style and interleaved."""
    results, positions = [], torch.tensor([0, 49, 3, 3, 17])
    for head_size, rotary_dim, interleaved in ((128, 128, False), (128, 64, True), (80, 20, False)):
        query, key = bench.normal(5, 4, head_size), bench.normal(5, 2, head_size)
        results.append(
            bench.run(
                ops.rotary, query, key, positions, cos_sin_cache(bench, rotary_dim), interleaved
            )
        )
    return bench.compare(results)


def rope_write_kv_cache(bench: Bench) -> Outcome:
    """Check the fused RoPE and KV cache write, by attending to what it wrote."""
    context = KVContext(bench, KVBlockShape(BLOCK_SIZE, 2, 128, 128, bench.dtype), STEPS[0])
    num_tokens = len(context.slots)
    rope_args = torch.arange(num_tokens) % 50, cos_sin_cache(bench, 128), False
    write_args = context.values, *context.cache, context.slots
    rotated = bench.run(
        ops.rope_write_kv_cache,
        bench.normal(num_tokens, 4, 128),
        context.keys,
        *rope_args,
        *write_args,
    )
    query = bench.normal(context.num_tokens, 4, 128)
    out, options = bench.both(torch.zeros_like(query)), (0.1, 0, 0.0, None, None, True)
    bench.run(ops.paged_attention, out, None, query, *context.cache, *context.requests, *options)
    return bench.compare([rotated, out])


def mla_shape(bench: Bench, kv_lora_rank: int) -> KVBlockShape:
    """Return the block shape of an MLA KV cache."""
    return KVBlockShape(BLOCK_SIZE, 1, kv_lora_rank, 64, bench.dtype, is_mla=True)


def mla_weights(
    bench: Bench, num_heads: int, kv_lora_rank: int, qk_nope_head_dim: int, v_head_dim: int
) -> list[Pair]:
    """Return MLA's packed per-head weights: the absorbed query projection, K up and V up."""
    key_up, value_up = (
        bench.normal(num_heads, n, kv_lora_rank, scale=kv_lora_rank**-0.5)
        for n in (qk_nope_head_dim, v_head_dim)
    )
    stacks = key_up.mT.contiguous(), key_up, value_up
    return [bench.weight(stack.clone(), WeightRole.PER_HEAD) for stack in stacks]


def mla_attention(
    bench: Bench,
    num_heads: int = 4,
    kv_lora_rank: int = 512,
    qk_nope_head_dim: int = 128,
    v_head_dim: int = 128,
    steps: Steps = STEPS,
) -> Outcome:
    """Check MLA in each step. `STEPS` cover the absorbed and the expanded path."""
    weights, results = mla_weights(bench, num_heads, kv_lora_rank, qk_nope_head_dim, v_head_dim), []
    for step in steps:
        context = KVContext(bench, mla_shape(bench, kv_lora_rank), step)
        bench.run(ops.write_kv_cache, context.keys, context.values, *context.cache, context.slots)
        queries = (
            bench.normal(context.num_tokens, num_heads, head_size)
            for head_size in (qk_nope_head_dim, 64)
        )
        out = bench.both(torch.zeros(context.num_tokens, num_heads, v_head_dim, dtype=bench.dtype))
        inputs = *queries, *context.cache, *context.requests, *weights
        bench.run(ops.mla_attention, out, None, *inputs, kv_lora_rank, 0.1, 32, True)
        results.append(out)
    return bench.compare(results)


def partial_attention(bench: Bench, is_mla: bool = False) -> Outcome:
    """Check unmasked partial attention and its merge, as context parallelism uses them.

    The three parts attend to all keys, to none, and to a few.
    """
    shape = KVBlockShape(BLOCK_SIZE, 2, 128, 128, bench.dtype)
    context = KVContext(bench, mla_shape(bench, 512) if is_mla else shape, STEPS[1])
    bench.run(ops.write_kv_cache, context.keys, context.values, *context.cache, context.slots)
    starts, (lengths, _), table = context.requests
    queries = [
        bench.normal(context.num_tokens, 4, head_size) for head_size in (128, 64)[: 1 + is_mla]
    ]
    operator: ops.Operator[..., None] = ops.mla_attention if is_mla else ops.paged_attention
    options = (
        (*mla_weights(bench, 4, 512, 128, 128), 512, 0.1, 32)
        if is_mla
        else (0.1, 0, 0.0, None, None)
    )

    results = bench.both(torch.zeros(context.num_tokens, 3, 4, 128, dtype=bench.dtype))
    lse = bench.both(torch.zeros(context.num_tokens, 3, 4))
    for part, kv_lens in enumerate((lengths, lengths * 0, lengths % 3)):
        outs = (Pair(*(x[:, part] for x in pair)) for pair in (results, lse))
        inputs = *queries, *context.cache, starts, on_host(kv_lens), table
        bench.run(operator, *outs, *inputs, *options, False)
    merged = [bench.both(pair.for_reference[:, 0] * 0) for pair in (results, lse)]
    bench.run(ops.merge_attention, *merged, results, lse)
    return bench.compare(merged)
