"""Self-tests of the SSM operators: causal conv1d and the scan."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton import ops
from vllm_piton.kv_cache.spec import ConvChannels, LayerRegion, SSMStateShape
from vllm_piton.selftest.compare import Bench, Outcome, Pair, on_host


class _Request(NamedTuple):
    query_len: int
    # The block that holds the initial SSM state, or -1 for zeros.
    source: int
    # The blocks that receive the state after each of the request's last tokens.
    targets: Sequence[int]


# A padded decode step, and a step with drafts and prefills.
_STEPS = (
    (_Request(1, 3, [3]), _Request(1, -1, [4]), _Request(1, 5, [6]), _Request(1, -1, [])),
    (
        _Request(1, 4, [4]),
        _Request(3, 2, [1, 2, 7]),
        _Request(70, 8, [8]),
        _Request(2, -1, [9]),
        _Request(130, -1, [10]),
    ),
)
_NUM_BLOCKS, _MAX_DECODE_LEN = 11, 3


def _filled(bench: Bench, shape: SSMStateShape, part: int) -> Pair:
    """Return one part of an SSM state cache, filled alike for the device and the reference."""
    page_size_bytes = bench.device.kv_cache.page_size_bytes(shape)
    pool = bench.device.kv_cache.allocate(
        _NUM_BLOCKS * page_size_bytes, _NUM_BLOCKS, {"": LayerRegion(0, page_size_bytes, shape)}
    )
    state = pool.layers[""].views[part]
    reference = bench.normal(*state.shape).to(state.dtype)
    reference[:, shape.state_bytes[part] // state.itemsize :] = 0
    return Pair(state.copy_(reference), reference)


def _blocks(step: Sequence[_Request]) -> list[Tensor]:
    """Return each token's source block and target block."""
    sources = [request.source for request in step for _ in range(request.query_len)]
    targets = [block for n, _, blocks in step for block in (*[-1] * (n - len(blocks)), *blocks)]
    return [torch.tensor(block_ids, dtype=torch.int32) for block_ids in (sources, targets)]


def _without_null_block(states: Pair) -> Pair:
    return Pair(*(x[1:].clone() for x in states))


def causal_conv1d(
    bench: Bench, channels: int = 96, kernel_size: int = 4, kind: str = "silu"
) -> Outcome:
    """Check the convolution's outputs and the `conv_state` that it leaves."""
    shape = SSMStateShape(
        1, 8, bench.dtype, kernel_size - 1, (ConvChannels(channels, 1),), bench.dtype
    )
    conv_state, results = _filled(bench, shape, 1), []
    for step, bias in zip(_STEPS, (None, bench.normal(channels)), strict=True):
        depths = torch.cat([torch.arange(request.query_len, dtype=torch.int32) for request in step])
        inputs = bench.normal(len(depths), channels), bench.normal(kernel_size, channels), bias
        results.append(
            bench.run(ops.causal_conv1d, *inputs, conv_state, depths, *_blocks(step), kind)
        )
        results.append(_without_null_block(conv_state))
    return bench.compare(results)


def ssm_scan(
    bench: Bench,
    delta_rule: bool,
    num_heads: tuple[int, int] = (2, 4),
    head_sizes: tuple[int, int] = (32, 48),
    decay_by_row: bool = False,
) -> Outcome:
    """Check the outputs and the `ssm_state` of the scan, with or without the delta rule.

    `num_heads` and `head_sizes` are each (keys, values). `decay_by_row` is as in Kimi's KDA.
    """
    dtype = bench.device.kv_cache.ssm_state_dtype or bench.dtype
    shape = SSMStateShape(num_heads[1], head_sizes[0] * head_sizes[1], dtype, 0, (), bench.dtype)
    ssm_state, results = _filled(bench, shape, 0), []
    for step in _STEPS:
        starts = torch.tensor(
            [0, *accumulate(request.query_len for request in step)], dtype=torch.int32
        )
        num_tokens = int(starts[-1])
        query, key = functional.normalize(
            bench.normal(2, num_tokens, num_heads[0], head_sizes[0]), dim=-1
        )
        decays, betas = torch.rand(2, num_tokens, num_heads[1], generator=bench.generator)
        if decay_by_row:
            decays = torch.rand(*decays.shape, head_sizes[0], generator=bench.generator)
        inputs = query, key, bench.normal(num_tokens, num_heads[1], head_sizes[1]), -3 * decays**4
        where = ssm_state, on_host(starts), *_blocks(step)
        beta = betas.to(bench.dtype) if delta_rule else None
        results.append(
            bench.run(ops.ssm_scan, *inputs, beta, *where, 0.7, delta_rule, _MAX_DECODE_LEN)
        )
        results.append(_without_null_block(ssm_state))
    return bench.compare(results)
