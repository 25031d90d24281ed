"""The kernels of `--quantization int8` and `fp8`, bit for bit against their formulas in torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import cpu, generators, quantize_online
from vllm_piton.quant import hadamard

dtypes = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16])


@st.composite
def weights(draw):
    """Draw a TP shard whose rows span many magnitudes, down to subnormals and zero."""
    generator, k = draw(generators), draw(st.sampled_from([1, 31, 32, 77, 128, 200, 1100]))
    sizes = torch.tensor([0, 1e-43, 1e-38, 1e-6, 0.02, 1, 1000])[:, None]
    weight = torch.randn(len(sizes), 2 * k, generator=generator) ** 3 * sizes
    weight = weight.clamp(-60000, 60000).to(draw(dtypes))[:, k:]
    return weight.T.contiguous().T if draw(st.booleans()) else weight


def divided(values, scales):
    return values / scales.where(scales != 0, 1)


def assert_fp8_is_exact(weight):
    matrix = quantize_online(*weight.split(4), method="fp8")
    scales = weight.float().abs().amax(1, keepdim=True) / 448
    codes = divided(weight.float(), scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(matrix.scales, scales)
    assert torch.equal(matrix.qweight.view(torch.uint8), codes.view(torch.uint8))


@given(weights())
def test_fp8_has_the_bits_of_its_formula(weight):
    assert_fp8_is_exact(weight)


def test_fp8_rounds_every_float16_as_torch_does():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    assert_fp8_is_exact(values[None, values.abs() <= 448])


@given(weights(), st.booleans())
def test_int8_has_the_bits_of_its_formula(weight, is_lm_head):
    matrix, rows = quantize_online(*weight.split(6), is_lm_head=is_lm_head), weight.float()
    if is_lm_head:
        rows = (rows - matrix.moments[0]) / matrix.moments[1]
    groups = hadamard.rotate(rows).split(128, dim=1)
    scales = [(x.abs().amax(1, keepdim=True) / 127).bfloat16().float() for x in groups]
    codes = torch.cat(list(map(divided, groups, scales)), dim=1).round().clamp(-128, 127)
    assert torch.equal(matrix.scales, torch.cat(scales, dim=1))
    assert torch.equal(matrix.qweight, codes.to(torch.int8))


@pytest.mark.parametrize("method", ["int8", "fp8"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_own_row(method, value):
    weight = torch.ones(2, 40, dtype=torch.float16)
    weight[1, 7] = value
    assert quantize_online(weight, method=method).scales.isfinite().tolist() == [[True], [False]]


@pytest.mark.parametrize("name", ["qweight", "scales", "moments"])
def test_the_kernel_refuses_a_tensor_that_is_too_small(name):
    arguments = {
        "qweight": torch.empty(4, 200, dtype=torch.uint8),
        "scales": torch.empty(4, 2),
        "weight": torch.ones(4, 200),
        "moments": torch.ones(2, 200),
    }
    cpu().runtime.quantize_int8(**arguments)
    with pytest.raises(ValueError, match=name):
        cpu().runtime.quantize_int8(**arguments | {name: arguments[name][1:]})
