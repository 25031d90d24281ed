"""Checks of the operators of state-space layers."""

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
    source: int
    # Of its last rows.
    targets: Sequence[int]


# A step that decodes and is padded, and one with drafts and prompts.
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
    page = bench.device.kv_cache.page_size_bytes(shape)
    pool = bench.device.kv_cache.allocate(
        _NUM_BLOCKS * page, _NUM_BLOCKS, {"": LayerRegion(0, page, shape)}
    )
    own = pool.layers[""].views[part]
    plain = bench.normal(*own.shape).to(own.dtype)
    plain[:, shape.state_bytes[part] // own.itemsize :] = 0
    return Pair(own.copy_(plain), plain)


def _blocks(step: Sequence[_Request]) -> list[Tensor]:
    sources = [each.source for each in step for _ in range(each.query_len)]
    targets = [at for n, _, own in step for at in (*[-1] * (n - len(own)), *own)]
    return [torch.tensor(each, dtype=torch.int32) for each in (sources, targets)]


def _without_null_block(states: Pair) -> Pair:
    return Pair(*(each[1:].clone() for each in states))


def causal_conv1d(bench: Bench, channels: int = 96, taps: int = 4, kind: str = "silu") -> Outcome:
    shape = SSMStateShape(1, 8, bench.dtype, taps - 1, (ConvChannels(channels, 1),), bench.dtype)
    states, results = _filled(bench, shape, 1), []
    for step, bias in zip(_STEPS, (None, bench.normal(channels)), strict=True):
        depths = torch.cat([torch.arange(each.query_len, dtype=torch.int32) for each in step])
        given = bench.normal(len(depths), channels), bench.normal(taps, channels), bias
        results.append(bench.run(ops.causal_conv1d, *given, states, depths, *_blocks(step), kind))
        results.append(_without_null_block(states))
    return bench.compare(results)


def ssm_scan(
    bench: Bench,
    corrects: bool,
    heads: tuple[int, int] = (2, 4),
    widths: tuple[int, int] = (32, 48),
) -> Outcome:
    """Both sizes are of the keys, and then of the values."""
    dtype = bench.device.kv_cache.ssm_state_dtype or bench.dtype
    shape = SSMStateShape(heads[1], widths[0] * widths[1], dtype, 0, (), bench.dtype)
    states, results = _filled(bench, shape, 0), []
    for step in _STEPS:
        starts = torch.tensor([0, *accumulate(each.query_len for each in step)], dtype=torch.int32)
        rows = int(starts[-1])
        query, key = functional.normalize(bench.normal(2, rows, heads[0], widths[0]), dim=-1)
        decays, strengths = torch.rand(2, rows, heads[1], generator=bench.generator)
        given = query, key, bench.normal(rows, heads[1], widths[1]), -3 * decays**4
        where = states, on_host(starts), *_blocks(step)
        strength = strengths.to(bench.dtype) if corrects else None
        results.append(
            bench.run(ops.ssm_scan, *given, strength, *where, 0.7, corrects, _MAX_DECODE_LEN)
        )
        results.append(_without_null_block(states))
    return bench.compare(results)
