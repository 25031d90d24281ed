import pytest
import torch

from vllm_piton.quant import online


def squared_error(weight, restored):
    return (restored - weight).square().sum() / weight.square().sum()


def test_int4_is_closer_than_rounding_each_groups_peak_to_minus_eight():
    weight = torch.randn(600, 256, generator=torch.Generator())
    groups = weight.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = ((groups / scales).round().clamp(-8, 7) * scales).view(weight.shape)
    matrix = online.quantized(weight, 4)
    assert (matrix.codes.min(), matrix.codes.max()) == (-8, 7)
    assert squared_error(weight, matrix.dequantized()) < 0.93 * squared_error(weight, plain)


@pytest.mark.parametrize(("bits", "bound"), [(8, 1e-4), (4, 1e-2)])
def test_rows_of_zeros_and_any_depth_survive(bits, bound):
    weight = torch.randn(40, 77, generator=torch.Generator())
    weight[3] = 0
    restored = online.quantized(weight, bits).dequantized()
    assert not restored[3].any()
    assert squared_error(weight, restored) < bound
