"""The error of the online int8 and int4 weight quantizers."""

from functools import partial

import pytest
import torch

from tests.support.kernels import quantize_online
from vllm_piton.quant import online

quantize_lm_head = partial(quantize_online, is_lm_head=True)


def squared_error(weight, restored):
    return (restored - weight).square().sum() / weight.square().sum()


def test_int4_is_closer_than_rounding_each_groups_peak_to_minus_eight():
    weight = torch.randn(600, 256, generator=torch.Generator())
    groups = weight.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = ((groups / scales).round().clamp(-8, 7) * scales).view(weight.shape)
    matrix = online.quantize_weight(weight, 4)
    assert (matrix.qweight.min(), matrix.qweight.max()) == (-8, 7)
    assert squared_error(weight, matrix.dequantized()) < 0.93 * squared_error(weight, plain)


@pytest.mark.parametrize(
    ("quantize", "bound"),
    [
        (quantize_online, 1e-4),
        (partial(online.quantize_weight, bits=8), 1e-4),
        (partial(online.quantize_weight, bits=4), 1e-2),
    ],
)
def test_zero_rows_and_an_odd_k_are_quantized_accurately(quantize, bound):
    weight = torch.randn(40, 77, generator=torch.Generator())
    weight[3] = 0
    restored = quantize(weight).dequantized()
    assert not restored[3].any()
    assert squared_error(weight, restored) < bound


def test_the_lm_head_tolerates_a_massive_activation_on_near_constant_weights():
    generator = torch.Generator()
    weight, x = torch.randn(500, 200, generator=generator), torch.randn(9, 200, generator=generator)
    weight[:, 7], x[:, 7] = weight[:, 7] / 200 - 2, 500
    error = quantize_lm_head(weight).reference_gemm(x) - x @ weight.T
    assert error.square().mean().sqrt() < 0.012 * (x @ weight.T).std(-1).mean()


def test_an_lm_head_is_the_same_whether_its_padding_comes_with_it_or_after_it():
    weight = torch.randn(700, 200, generator=torch.Generator()) + 1
    weight[690:] = 0
    joined = quantize_lm_head(*weight.split(690))
    whole = quantize_lm_head(weight)
    assert torch.equal(joined.dequantized(), whole.dequantized())


@pytest.mark.parametrize("value", [0.0, 0.3])
def test_an_lm_head_of_equal_rows_is_restored(value):
    weight = torch.full((5, 40), value)
    torch.testing.assert_close(quantize_lm_head(weight).dequantized(), weight)
