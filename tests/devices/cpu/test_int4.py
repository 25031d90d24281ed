"""The quantizer of `--quantization int4`."""

import pytest
import torch

from tests.support.kernels import cpu, normal
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.quant import int4, online
from vllm_piton.quant.online import WeightSite

MLP, ATTENTION = (
    WeightSite(f"model.layers.5.{x}", 24) for x in ("mlp.up_proj", "self_attn.o_proj")
)


def quantized(device, site, *shards):
    return device.weights.quantizer("int4", WeightRole.LINEAR, site)(shards)


def relative_error(actual, expected):
    return float((actual - expected).square().sum() / expected.square().sum())


@pytest.mark.parametrize("k", [20, 100, 1024])
@pytest.mark.parametrize(
    ("site", "bits", "bound"),
    [(MLP, 4, 7.5e-3), (ATTENTION, 5, 2.5e-3), (WeightSite(is_lm_head=True), 6, 6e-4)],
)
def test_the_error_is_that_of_the_bits_and_shrinks_nothing(device, k, site, bits, bound):
    weight = normal(torch.Generator(), 600, k, dtype=torch.bfloat16)
    matrix = quantized(device, site, weight)
    restored, weight = matrix.dequantized(), weight.float()
    assert matrix.bits == bits
    # Of so few columns, the two that get finer steps take much of the range.
    assert relative_error(restored, weight) < bound * (1.1 if k > 512 else 3)
    restored, weight = ((x - matrix.moments[0]) / matrix.moments[1] for x in (restored, weight))
    assert float((restored * weight).sum() / weight.square().sum()) == pytest.approx(1, abs=2e-3)


def test_columns_with_large_inputs_lose_less_than_with_uniform_levels():
    generator = torch.Generator()
    sizes = normal(generator, 1024, scale=0.7).exp()
    weight, x = normal(generator, 256, 1024) / sizes, normal(generator, 64, 1024) * sizes
    ours, uniform = (
        relative_error(x @ matrix.dequantized().T, x @ weight.T)
        for matrix in (quantized(cpu(), MLP, *weight.split(128)), online.quantize_weight(weight, 4))
    )
    assert ours < uniform / 4


def test_zeros_stay_zeros_and_threads_change_no_bit(device):
    weight = normal(torch.Generator(), 100, 200)
    weight[3], weight[:, 7] = 0, 0
    one, three = (quantized(cpu(device.instruction_set, x), MLP, weight) for x in (1, 3))
    assert torch.equal(one.dequantized(), three.dequantized())
    assert not one.dequantized()[3].any()
    assert not quantized(device, MLP, weight * 0).dequantized().any()


@pytest.mark.parametrize(
    ("num_layers", "wider"), [(7, []), (8, [7]), (16, [0, 15]), (80, [0, 78, 79]), (0, [])]
)
def test_at_most_one_layer_in_eight_gets_more_bits(num_layers, wider):
    sites = [WeightSite(f"layers.{i}.mlp.experts", num_layers) for i in range(num_layers or 9)]
    assert [i for i, site in enumerate(sites) if int4.bits_for(site) > 4] == wider
