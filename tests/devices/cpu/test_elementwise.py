"""The CPU's per-token kernels: norms, activations, RoPE, arithmetic and gather."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import (
    FLOAT_TYPES,
    assert_rounds_alike,
    assert_same_bits,
    float_types,
    generators,
    normal,
    run_on,
    strided,
)
from vllm_piton import ops
from vllm_piton.ops.activation import ACTIVATIONS

token_counts = st.one_of(st.integers(1, 9), st.just(131))
widths = st.one_of(st.integers(1, 70), st.just(577))
shapes = st.one_of(
    st.tuples(token_counts, widths), st.tuples(token_counts, st.integers(1, 5), widths)
)
act_fns = st.sampled_from(list(ACTIVATIONS))


@given(generators, shapes, float_types, st.one_of(st.none(), float_types))
def test_rms_norms_equal_their_references(device, generator, shape, dtype, weight_dtype):
    x, residual = (strided(normal(generator, *shape, dtype=dtype, scale=3)) for _ in range(2))
    weight = weight_dtype and normal(generator, shape[-1], dtype=weight_dtype)
    assert_rounds_alike(
        run_on(device, ops.rms_norm, x, weight, 1e-2), ops.rms_norm.reference(x, weight, 1e-2)
    )
    normed, total = run_on(device, ops.add_rms_norm, x, residual, weight, 1e-2)
    expected, expected_total = ops.add_rms_norm.reference(x, residual, weight, 1e-2)
    assert_same_bits(total, expected_total)
    assert_rounds_alike(normed, expected)
    assert_same_bits(normed, run_on(device, ops.rms_norm, total, weight, 1e-2))


@given(generators, shapes, float_types, st.booleans())
def test_layer_norm_equals_its_reference(device, generator, shape, dtype, affine):
    x = strided(normal(generator, *shape, dtype=dtype) + 2)
    weight, bias = (normal(generator, shape[-1], dtype=dtype) if affine else None for _ in range(2))
    assert_rounds_alike(
        run_on(device, ops.layer_norm, x, weight, bias, 1e-2),
        ops.layer_norm.reference(x, weight, bias, 1e-2),
    )


@given(generators, token_counts, widths, float_types, act_fns, st.sampled_from([0.1, 3.0]))
def test_activations_equal_their_references(
    device, generator, num_tokens, width, dtype, act_fn, scale
):
    x = strided(normal(generator, num_tokens, 2 * width, dtype=dtype, scale=scale))
    for operator in (ops.activation, ops.gated_activation):
        assert_rounds_alike(run_on(device, operator, x, act_fn), operator.reference(x, act_fn))


@pytest.mark.parametrize("act_fn", ACTIVATIONS)
def test_activations_take_extreme_values(device, act_fn):
    x = torch.tensor([[-1e10, -200.0, -88.0, -0.0, 1e-30, 88.0, 200.0, 1e10, torch.nan]])
    torch.testing.assert_close(
        run_on(device, ops.activation, x, act_fn),
        ops.activation.reference(x, act_fn),
        equal_nan=True,
    )


@given(generators, token_counts, st.integers(1, 40), st.integers(0, 19), float_types, st.booleans())
def test_rotary_has_the_bits_of_its_reference(
    device, generator, num_tokens, pairs, unrotated, dtype, interleaved
):
    width = 2 * pairs + unrotated
    query, key = (
        strided(normal(generator, num_tokens, heads, width, dtype=dtype)) for heads in (3, 2)
    )
    positions = torch.randint(50, (num_tokens,), generator=generator)
    arguments = query, key, positions, normal(generator, 50, 2 * pairs, dtype=dtype), interleaved
    rotated, expected = run_on(device, ops.rotary, *arguments), ops.rotary.reference(*arguments)
    assert_same_bits(rotated[0], expected[0])
    assert_same_bits(rotated[1], expected[1])


@given(generators, shapes, float_types, st.sampled_from(["add", "subtract", "multiply", "divide"]))
def test_arithmetic_has_torchs_bits(device, generator, shape, dtype, operation):
    left, right = (strided(normal(generator, *shape, dtype=dtype)) for _ in range(2))
    out = torch.empty(shape, dtype=dtype)
    device.runtime.elementwise(out, left, right, 0, operation)
    assert_same_bits(out, getattr(torch, operation)(left, right))


@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:])
def test_conversions_agree_with_torch_on_every_value_and_between_them(device, dtype):
    all_values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[None]
    widened = torch.empty(all_values.shape)
    device.runtime.elementwise(widened, all_values, None, 0, "copy")
    torch.testing.assert_close(widened, all_values.float(), rtol=0, atol=0, equal_nan=True)

    halfway = widened[:, :-1] / 2 + widened[:, 1:] / 2
    wide = torch.cat((widened, halfway, halfway * 1.0001, widened * 3), dim=1)
    # AVX-512's conversion to bfloat16 flushes float32 subnormals to zero.
    wide[wide.abs() < torch.finfo(torch.float32).tiny] = 0
    narrowed = torch.empty(wide.shape, dtype=dtype)
    device.runtime.elementwise(narrowed, wide, None, 0, "copy")
    torch.testing.assert_close(narrowed, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


@given(generators, token_counts, widths, float_types)
def test_gather_copies_rows(device, generator, num_tokens, width, dtype):
    table = strided(normal(generator, 23, width, dtype=dtype))
    ids = torch.randint(23, (num_tokens,), generator=generator)
    out = torch.empty(num_tokens, width, dtype=dtype)
    device.runtime.gather(out, ids, table)
    assert_same_bits(out, table[ids])
