"""A replay computes a graph's tail only for the wanted tokens, and gives those the same bits."""

import pytest
import torch

from tests.support.graphs import CAPACITY, WIDTH, Pass
from tests.support.kernels import assert_same_bits, cpu, normal
from tests.support.matrices import packed
from vllm_piton import ops

WEIGHT = packed(cpu(), normal(torch.Generator(), WIDTH, WIDTH))


def linear(x):
    return ops.linear(x, WEIGHT, None, WIDTH, x.dtype)


def layer(x, _):
    residual = x * 2
    mixed = linear(residual).cumsum(0)
    by_head = ops.rms_norm(linear(mixed).view(-1, 2, 32), None, 1e-5)
    return linear(by_head.flatten(1) + residual)


def reads_an_input_last(x, _):
    return linear(linear(x)) + x


@pytest.mark.parametrize("wanted", [[99], [0, 2, 40, 98], []])
@pytest.mark.parametrize(("function", "skips"), [(layer, True), (reads_an_input_last, False)])
def test_only_the_tail_is_skipped(function, skips, wanted):
    graphed = Pass(function)
    graphed.x.copy_(normal(torch.Generator(), CAPACITY, WIDTH))
    with ops.use_kernels(cpu().kernels):
        expected = graphed.eager(CAPACITY)
        result = graphed.graphed(CAPACITY, wanted=wanted)
    assert_same_bits(result[wanted], expected[wanted])
    assert torch.equal(result, expected) != skips
