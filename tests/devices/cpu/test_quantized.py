"""The CPU's GEMMs of int8, int4, FP8, FP4 and blocks, against their references."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import (
    assert_rounds_alike,
    assert_same_bits,
    cpu,
    float_types,
    generators,
    normal,
    quantize_online,
    run_on,
    strided,
)
from tests.support.matrices import (
    BLOCK_CODES,
    QUANT_FORMATS,
    BlockSpec,
    QuantSpec,
    packed,
    quant_specs,
)
from vllm_piton import ops
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.quant import online
from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix

m_sizes = st.one_of(st.integers(1, 14), st.sampled_from([25, 72, 73, 265]))
n_sizes = st.sampled_from([1, 31, 64, 97, 300])
k_sizes = st.sampled_from([1, 30, 32, 160, 577, 2200])


@pytest.mark.parametrize("format", QUANT_FORMATS)
@given(st.data(), generators, float_types, m_sizes, n_sizes, k_sizes, st.booleans())
def test_linear_equals_its_reference(device, format, data, generator, dtype, m, n, k, biased):
    matrix = data.draw(quant_specs(format)).matrix(generator, n, k)
    x = strided(normal(generator, m, k, dtype=dtype))
    rest = normal(generator, n) if biased else None, n, torch.float32
    out = run_on(device, ops.linear, x, packed(device, matrix), *rest)
    # An unquantized 16-bit input is kept to 2^-16 of its token's largest element.
    assert_rounds_alike(
        out, ops.linear.reference(x, ops.unpacked_weight(matrix), *rest), absolute=3e-4
    )


@pytest.mark.parametrize("format", QUANT_FORMATS)
@given(st.data(), generators, float_types, m_sizes, k_sizes, st.sampled_from([1, 3]))
def test_a_token_has_the_same_bits_in_any_batch_and_in_a_gated_gemm(
    device, format, data, generator, dtype, m, k, threads
):
    weight = packed(device, data.draw(quant_specs(format)).matrix(generator, 128, k))
    x, row = normal(generator, m, k, dtype=dtype), data.draw(st.integers(0, m - 1))
    together = run_on(device, ops.linear, x, weight, None, 128, dtype)
    alone = run_on(
        cpu(device.instruction_set, threads), ops.linear, x[row : row + 1], weight, None, 128, dtype
    )
    assert_same_bits(alone, together[row : row + 1])
    gated = run_on(device, ops.gated_linear, x, weight, None, 128, "silu")
    assert_same_bits(gated, run_on(device, ops.gated_activation, together, "silu"))


@pytest.mark.parametrize("k", [20, 32, 50, 64, 96, 128, 200, 960])
def test_hadamard_activations_are_quantized_as_in_the_reference(device, k):
    """The weight is an identity, so even one activation that rounds differently would show."""
    identity = torch.eye(k, dtype=torch.int8)
    matrix = QuantizedMatrix(identity, torch.ones(k, 1), 8, k, ActivationQuant.HADAMARD)
    x, rest = normal(torch.Generator(), 100, k), (None, k, torch.float32)
    out = run_on(device, ops.linear, x, packed(device, matrix), *rest)
    assert torch.equal(out, ops.linear.reference(x, ops.unpacked_weight(matrix), *rest))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("act_quant", ActivationQuant)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_quantized_values_do_not_overflow(device, bits, act_quant, sign):
    half, k = 1 << bits - 1, 1024
    qweight = torch.tensor([[-half], [half - 1]], dtype=torch.int8).repeat(1, k)
    input_scale_offset = torch.tensor([1 / 128, 0]) if act_quant is ActivationQuant.STATIC else None
    matrix = QuantizedMatrix(
        qweight, torch.ones(2, 1), bits, k, act_quant, input_scale_offset=input_scale_offset
    )
    rest = torch.full((1, k), float(sign)), None, 2, torch.float32
    out = run_on(device, ops.linear, rest[0], packed(device, matrix), *rest[1:])
    assert_rounds_alike(out, ops.linear.reference(rest[0], ops.unpacked_weight(matrix), *rest[1:]))


@pytest.mark.parametrize("codes", BLOCK_CODES, ids=str)
@pytest.mark.parametrize("has_offsets", [False, True])
def test_each_width_of_blocks_is_exact_at_its_largest_values(device, codes, has_offsets):
    generator, k = torch.Generator(), 768
    for block_size, m in ((16, 1), (32, 2), (128, 1), (16, 7), (128, 29)):
        spec = BlockSpec(
            codes, block_size, 2, ActivationQuant.PER_GROUP, has_offsets, torch.float16
        )
        matrix = spec.matrix(generator, 34, k)
        matrix.qweight[0], matrix.qweight[1] = matrix.qweight.min(), matrix.qweight.max()
        x, rest = normal(generator, m, k), (None, 34, torch.float32)
        x[0] = 1
        out = run_on(device, ops.linear, x, packed(device, matrix), *rest)
        expected = ops.linear.reference(x, ops.unpacked_weight(matrix), *rest)
        # The first token's sums reach hundreds before they cancel.
        assert_rounds_alike(out, expected, absolute=1e-4)


@pytest.mark.parametrize("act_quant", sorted(set(ActivationQuant) - {ActivationQuant.STATIC}))
def test_a_nan_spoils_only_its_own_token_and_zeros_stay_zeros(device, act_quant):
    matrix = replace(
        online.quantize_weight(normal(torch.Generator(), 40, 200), 8), act_quant=act_quant
    )
    x = normal(torch.Generator(), 3, 200)
    x[0, 150], x[1] = torch.nan, 0
    out = run_on(device, ops.linear, x, packed(device, matrix), None, 40, torch.float32)
    assert out[0].isnan().all()
    assert not out[1].any()
    assert out[2].isfinite().all()


@given(generators, float_types, n_sizes, k_sizes, st.booleans())
def test_a_tied_embedding_reads_an_int8_lm_head(device, generator, dtype, n, k, rotated):
    weight = normal(generator, n, k)
    matrix = (
        quantize_online(weight, is_lm_head=True) if rotated else online.quantize_weight(weight, 8)
    )
    ids = torch.randint(n, (5,), generator=generator)
    out = run_on(device, ops.embedding, ids, packed(device, matrix), n, k, dtype, None)
    assert_same_bits(
        out, ops.embedding.reference(ids, ops.unpacked_weight(matrix), n, k, dtype, None)
    )


@pytest.mark.parametrize("format", QUANT_FORMATS)
@given(st.data(), generators, n_sizes, k_sizes)
def test_an_embedding_reads_any_format(device, format, data, generator, n, k):
    matrix = data.draw(quant_specs(format)).matrix(generator, n, k)
    ids, rest = torch.randint(n, (5,), generator=generator), (n, k, torch.float32, None)
    out = run_on(device, ops.embedding, ids, packed(device, matrix), *rest)
    assert_same_bits(out + 0, ops.embedding.reference(ids, ops.unpacked_weight(matrix), *rest) + 0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint8])
def test_every_fp8_and_fp4_code_has_its_value(device, dtype):
    codes = torch.arange(16 if dtype == torch.uint8 else 256, dtype=torch.uint8)
    codes = codes[codes & 127 != 127].view(dtype)[None]
    values = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    expected = (
        torch.tensor([values + [-x for x in values]]) if dtype == torch.uint8 else codes.float()
    )
    k = codes.shape[1]
    weight = packed(device, QuantizedMatrix(codes, torch.ones(1, 1), 4 if k == 16 else 8, k))
    for x in torch.eye(k, dtype=torch.bfloat16).split([1, k - 1]):
        out = run_on(device, ops.linear, x, weight, None, 1, torch.float32)
        assert torch.equal(out, x.float() @ expected.T)


@pytest.mark.parametrize(("method", "stored"), [("int8", 8.13), ("int4", 4.41), ("fp8", 8.04)])
def test_packing_adds_only_the_scales(method, stored):
    quantize = cpu().weights.quantizer(method, WeightRole.LINEAR, online.WeightSite())
    weight = packed(cpu(), quantize([normal(torch.Generator(), 256, 1024)]))
    assert 8 * sum(part.nbytes for part in weight.tensors()) < stored * 256 * 1024


@pytest.mark.parametrize(("group_size", "bits_in_a_file"), [(32, 4.25), (16, 4.5)])
def test_mxfp4_and_nvfp4_keep_the_size_of_their_files(group_size, bits_in_a_file):
    spec = QuantSpec("float4", group_size, ActivationQuant.NONE, False, False, torch.float32)
    weight = packed(cpu(), replace(spec, is_microscaled=True).matrix(torch.Generator(), 256, 1024))
    assert 8 * sum(part.nbytes for part in weight.tensors()) < 1.01 * bits_in_a_file * 256 * 1024
