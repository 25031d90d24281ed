"""Self-tests of attention layers in a graph, whose sequence lengths change with each replay.

Each layer makes the calls of vLLM's, so that a device fuses what it would fuse in a model.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.graph.capture import MAX_TRACE_TOKENS
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.ops import PackedWeight
from vllm_piton.selftest.attention import (
    BLOCK_SIZE,
    KVContext,
    Steps,
    cos_sin_cache,
    mla_shape,
    mla_weights,
)
from vllm_piton.selftest.compare import Bench, Outcome, Pair
from vllm_piton.selftest.gemm import matrix
from vllm_piton.selftest.graphs import NUM_TOKENS, GraphTrial, Inputs

_HIDDEN_SIZE, _HEAD_SIZE, _NUM_HEADS, _NUM_KV_HEADS = 128, 128, 4, 2
_KV_LORA_RANK, _ROPE_SIZE = 512, 64
_MAX_SEQ_LEN, _EPSILON, _SCALE = 260, 1e-6, 0.1
# Steps of NUM_TOKENS tokens, as in `attention.STEPS`. In a short sequence the step's own keys
# decide the result, and in a long one its length does.
DECODES = tuple(
    [(1, seq_len) for seq_len in seq_lens]
    for seq_lens in (
        (1, 2, 3, 4, 128, 129, 9, 260),
        (2, 3, 260, 1, 129, 5, 130, 2),
        (200, 1, 2, 129, 3, 257, 4, 128),
        (3, 130, 1, 2, 256, 2, 60, 5),
    )
)
DRAFTS = (
    ((2, 2), (3, 130), (1, 5), (2, 260)),
    ((4, 4), (4, 129)),
    ((1, 200), (2, 3), (1, 1), (3, 257), (1, 2)),
    DECODES[0],
    ((8, 10),),
)


def _idle(num_tokens: int, num_columns: int) -> Sequence[Sequence[int]]:
    zeros = [0] * num_tokens
    return zeros, [-1] * num_tokens, range(num_tokens + 1), [1] * num_tokens, zeros * num_columns


def _values(step: Sequence[tuple[int, int]], table: list[list[int]]) -> Sequence[Sequence[int]]:
    """Return a step's positions, slots, query starts, sequence lengths and flat block table."""
    query_lens, seq_lens = zip(*step, strict=True)
    tokens = [(i, n) for i, (count, end) in enumerate(step) for n in range(end - count, end)]
    slots = [table[i][n // BLOCK_SIZE] * BLOCK_SIZE + n % BLOCK_SIZE for i, n in tokens]
    blocks = [block for row in table for block in row]
    return [n % 50 for _, n in tokens], slots, [0, *accumulate(query_lens)], seq_lens, blocks


def _replay(
    bench: Bench, layer: Callable[..., Tensor], shape: KVBlockShape, steps: Steps, *weights: Pair
) -> Outcome:
    """Check `layer(x, positions, slots, cache, requests, *weights)` on a filled KV cache."""
    context = KVContext(bench, shape, [(1, _MAX_SEQ_LEN)] * NUM_TOKENS)
    bench.run(ops.write_kv_cache, context.keys, context.values, *context.cache, context.slots)
    table, device = context.requests[2].tolist(), bench.device.torch_device
    num_columns = len(table[0])
    inputs = Inputs(
        bench,
        _HIDDEN_SIZE,
        StagingBuffer("q", MAX_TRACE_TOKENS, device),
        StagingBuffer("q", MAX_TRACE_TOKENS, device),
        StagingBuffer("i", MAX_TRACE_TOKENS + 1),
        StagingBuffer("i", MAX_TRACE_TOKENS),
        StagingBuffer("i", MAX_TRACE_TOKENS * num_columns, device),
    )

    def forward(x: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
        positions, slots, starts, seq_lens, blocks, *layer_weights = rest
        cache, count = (keys, values, None, None), x.shape[0]
        requests = starts, seq_lens, blocks.view(-1, num_columns)
        return layer(x, positions[:count], slots[:count], cache, requests, *layer_weights)

    args = *context.cache[:2], *inputs.vectors, *weights
    trial = GraphTrial(bench, forward, inputs, args, lambda count: _idle(count, num_columns))
    trial.run([_values(step, table) for step in steps])
    return trial.outcome()


def _projection(bench: Bench, out_features: int) -> Pair:
    return bench.weight(matrix(bench, "float", out_features, _HIDDEN_SIZE))


def _gamma(bench: Bench, size: int) -> Pair:
    return bench.both(1 + bench.normal(size, scale=0.3))


def gqa(bench: Bench, steps: Steps = DECODES, qk_norm: bool = False, window: int = 0) -> Outcome:
    """Check a GQA layer. `qk_norm` adds Qwen3's norms, which a device may fuse with RoPE."""
    sizes = [count * _HEAD_SIZE for count in (_NUM_HEADS, _NUM_KV_HEADS, _NUM_KV_HEADS)]

    def layer(
        x: Tensor,
        positions: Tensor,
        slots: Tensor,
        cache: tuple[Any, Any, Any, Any],
        requests: tuple[Tensor, Tensor, Tensor],
        projection: PackedWeight,
        cos_sin: Tensor,
        query_gamma: Tensor,
        key_gamma: Tensor,
    ) -> Tensor:
        qkv = ops.linear(x, projection, None, sum(sizes), x.dtype)
        query, key, value = (part.unflatten(1, (-1, _HEAD_SIZE)) for part in qkv.split(sizes, 1))
        if qk_norm:
            query = ops.rms_norm(query, query_gamma, _EPSILON)
            key = ops.rms_norm(key, key_gamma, _EPSILON)
        query = ops.rope_write_kv_cache(query, key, positions, cos_sin, False, value, *cache, slots)
        out = torch.empty_like(query)
        rest: Any = *cache, *requests, _SCALE, window, 0.0, None, None, True
        ops.paged_attention(out, None, query, *rest)
        return out.flatten(1)

    shape = KVBlockShape(BLOCK_SIZE, _NUM_KV_HEADS, _HEAD_SIZE, _HEAD_SIZE, bench.dtype)
    weights = _projection(bench, sum(sizes)), bench.both(cos_sin_cache(bench, _HEAD_SIZE))
    gammas = _gamma(bench, _HEAD_SIZE), _gamma(bench, _HEAD_SIZE)
    return _replay(bench, layer, shape, steps, *weights, *gammas)


def mla(bench: Bench, steps: Steps = DECODES) -> Outcome:
    """Check an MLA layer, whose norm, RoPE and KV cache write a device may fuse."""
    query_size, kv_size = _NUM_HEADS * (_HEAD_SIZE + _ROPE_SIZE), _KV_LORA_RANK + _ROPE_SIZE

    def layer(
        x: Tensor,
        positions: Tensor,
        slots: Tensor,
        cache: tuple[Any, Any, Any, Any],
        requests: tuple[Tensor, Tensor, Tensor],
        query_projection: PackedWeight,
        kv_projection: PackedWeight,
        cos_sin: Tensor,
        gamma: Tensor,
        *per_head: PackedWeight,
    ) -> Tensor:
        kv = ops.linear(x, kv_projection, None, kv_size, x.dtype)
        latent, key_rope = kv.split((_KV_LORA_RANK, _ROPE_SIZE), dim=1)
        latent = ops.rms_norm(latent, gamma, _EPSILON)
        query = ops.linear(x, query_projection, None, query_size, x.dtype)
        query, query_rope = query.unflatten(1, (_NUM_HEADS, -1)).split((_HEAD_SIZE, _ROPE_SIZE), 2)
        rotated, key_rope = ops.rotary(query_rope, key_rope[:, None], positions, cos_sin, True)
        query_rope.copy_(rotated)
        ops.write_kv_cache(latent[:, None], key_rope, *cache, slots)
        out = query.new_empty(query.shape)
        rest: Any = *cache, *requests, *per_head, _KV_LORA_RANK, _SCALE, 32, True
        ops.mla_attention(out, None, query, query_rope, *rest)
        return out.flatten(1)

    return _replay(
        bench,
        layer,
        mla_shape(bench, _KV_LORA_RANK),
        steps,
        _projection(bench, query_size),
        _projection(bench, kv_size),
        bench.both(cos_sin_cache(bench, _ROPE_SIZE)),
        _gamma(bench, _KV_LORA_RANK),
        *mla_weights(bench, _NUM_HEADS, _KV_LORA_RANK, _HEAD_SIZE, _HEAD_SIZE),
    )
