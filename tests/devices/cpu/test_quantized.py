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
    run_on,
    strided,
)
from tests.support.matrices import CODES, packed, quantized_kinds
from vllm_piton import ops
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.quant import online
from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix

row_counts = st.one_of(st.integers(1, 14), st.sampled_from([25, 265]))
column_counts = st.sampled_from([1, 31, 64, 97, 300])
depths = st.sampled_from([1, 30, 32, 160, 577, 2200])


@pytest.mark.parametrize("codes", CODES)
@given(st.data(), generators, float_types, row_counts, column_counts, depths, st.booleans())
def test_linear_equals_its_reference(
    device, codes, data, generator, dtype, rows, columns, depth, biased
):
    matrix = data.draw(quantized_kinds(codes)).matrix(generator, columns, depth)
    x = strided(normal(generator, rows, depth, dtype=dtype))
    rest = normal(generator, columns) if biased else None, columns, torch.float32
    out = run_on(device, ops.linear, x, packed(device, matrix), *rest)
    # An unrounded row of 16 bits is kept to 2^-16 of its largest element.
    assert_rounds_alike(
        out, ops.linear.reference(x, ops.unpacked_weight(matrix), *rest), absolute=3e-4
    )


@pytest.mark.parametrize("codes", CODES)
@given(st.data(), generators, float_types, row_counts, depths, st.sampled_from([1, 3]))
def test_a_row_has_the_same_bits_in_any_batch_and_through_a_gate(
    device, codes, data, generator, dtype, rows, depth, threads
):
    weight = packed(device, data.draw(quantized_kinds(codes)).matrix(generator, 128, depth))
    x, row = normal(generator, rows, depth, dtype=dtype), data.draw(st.integers(0, rows - 1))
    together = run_on(device, ops.linear, x, weight, None, 128, dtype)
    alone = run_on(
        cpu(device.instruction_set, threads), ops.linear, x[row : row + 1], weight, None, 128, dtype
    )
    assert_same_bits(alone, together[row : row + 1])
    gated = run_on(device, ops.gated_linear, x, weight, None, 128, "silu")
    assert_same_bits(gated, run_on(device, ops.gated_activation, together, "silu"))


@pytest.mark.parametrize("depth", [20, 32, 50, 64, 96, 128, 200, 960])
def test_rotated_rows_get_the_codes_of_the_reference(device, depth):
    """Through an identity, where one code that rounds the other way would show."""
    identity = torch.eye(depth, dtype=torch.int8)
    matrix = QuantizedMatrix(identity, torch.ones(depth, 1), 8, depth, ActivationQuant.HADAMARD)
    x, rest = normal(torch.Generator(), 100, depth), (None, depth, torch.float32)
    out = run_on(device, ops.linear, x, packed(device, matrix), *rest)
    assert torch.equal(out, ops.linear.reference(x, ops.unpacked_weight(matrix), *rest))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rounding", ActivationQuant)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_overflow(device, bits, rounding, sign):
    half, depth = 1 << bits - 1, 1024
    codes = torch.tensor([[-half], [half - 1]], dtype=torch.int8).repeat(1, depth)
    input_scale_offset = torch.tensor([1 / 128, 0]) if rounding is ActivationQuant.STATIC else None
    matrix = QuantizedMatrix(
        codes, torch.ones(2, 1), bits, depth, rounding, input_scale_offset=input_scale_offset
    )
    rest = torch.full((1, depth), float(sign)), None, 2, torch.float32
    out = run_on(device, ops.linear, rest[0], packed(device, matrix), *rest[1:])
    assert_rounds_alike(out, ops.linear.reference(rest[0], ops.unpacked_weight(matrix), *rest[1:]))


@pytest.mark.parametrize("rounding", sorted(set(ActivationQuant) - {ActivationQuant.STATIC}))
def test_a_nan_spoils_its_own_row_alone_and_zeros_stay_zeros(device, rounding):
    matrix = replace(
        online.quantize_weight(normal(torch.Generator(), 40, 200), 8), act_quant=rounding
    )
    x = normal(torch.Generator(), 3, 200)
    x[0, 150], x[1] = torch.nan, 0
    out = run_on(device, ops.linear, x, packed(device, matrix), None, 40, torch.float32)
    assert out[0].isnan().all()
    assert not out[1].any()
    assert out[2].isfinite().all()


@given(generators, float_types, column_counts, depths, st.booleans())
def test_a_tied_embedding_reads_an_int8_head(device, generator, dtype, columns, depth, rotated):
    weight = normal(generator, columns, depth)
    matrix = online.LmHeadQuantizer()(weight) if rotated else online.quantize_weight(weight, 8)
    ids = torch.randint(columns, (5,), generator=generator)
    out = run_on(device, ops.embedding, ids, packed(device, matrix), columns, depth, dtype, None)
    assert_same_bits(
        out, ops.embedding.reference(ids, ops.unpacked_weight(matrix), columns, depth, dtype, None)
    )


@pytest.mark.parametrize(("bits", "stored"), [(8, 8.13), (4, 4.51)])
def test_packing_adds_only_the_scales(bits, stored):
    quantize = cpu().weights.quantizer(bits, WeightRole.LINEAR, is_lm_head=False)
    weight = packed(cpu(), quantize(normal(torch.Generator(), 256, 1024)))
    assert 8 * sum(part.nbytes for part in weight.tensors()) < stored * 256 * 1024
