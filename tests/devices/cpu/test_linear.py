"""The CPU's GEMM and embedding on float weights, both plain and compressed to 12 bits."""

import pytest
import torch
from hypothesis import example, given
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
from vllm_piton import ops

# M covers about one tile, several tiles, and more than a slab.
m_sizes = st.one_of(st.integers(1, 40), st.sampled_from([48, 49, 265, 300]))
n_sizes = st.one_of(st.integers(1, 70), st.just(611))
k_sizes = st.one_of(st.integers(1, 100), st.sampled_from([1025, 2111]))
act_fns = st.sampled_from(["silu", "gelu", "gelu_tanh"])


def problem(generator, m, n, k, dtype):
    """Return random x [m, k], weight [n, k] and bias [n]."""
    return (
        strided(normal(generator, m, k, dtype=dtype)),
        normal(generator, n, k, dtype=dtype, scale=k**-0.5),
        normal(generator, n, dtype=dtype),
    )


def run_linear(device, x, weight, bias=None, dtype=torch.float32):
    return run_on(
        device, ops.linear, x, device.weights.pack(weight.clone()), bias, len(weight), dtype
    )


@given(generators, m_sizes, n_sizes, k_sizes, float_types, st.booleans(), st.booleans())
@example(torch.Generator(), 300, 611, 2111, torch.bfloat16, True, False)
def test_linear_equals_its_reference(device, generator, m, n, k, dtype, biased, wide):
    x, weight, bias = problem(generator, m, n, k, dtype)
    bias, out_dtype = bias if biased else None, torch.float32 if wide else dtype
    assert_rounds_alike(
        run_linear(device, x, weight, bias, out_dtype),
        ops.linear.reference(x, ops.unpacked_weight(weight), bias, n, out_dtype),
    )


@given(generators, m_sizes, n_sizes, k_sizes, float_types, st.sampled_from([1, 3, 7]))
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(
    device, generator, m, n, k, dtype, threads
):
    x, weight, bias = problem(generator, m, n, k, dtype)
    together = run_linear(device, x, weight, bias)
    other = cpu(device.instruction_set, threads)
    for part in (slice(0, 1), slice(m // 2, None), slice(None)):
        assert_same_bits(run_linear(other, x[part], weight, bias), together[part])


@given(generators, m_sizes, st.integers(1, 11), k_sizes, float_types, act_fns, st.booleans())
def test_gated_linear_has_the_bits_of_its_two_parts(
    device, generator, m, panels, k, dtype, act_fn, compress
):
    device = cpu(device.instruction_set, compress=compress)
    x, weight, bias = problem(generator, m, 64 * panels, k, dtype)
    packed = device.weights.pack(weight.clone())
    assert_same_bits(
        run_on(device, ops.gated_linear, x, packed, bias, len(weight), act_fn),
        run_on(device, ops.gated_activation, run_linear(device, x, weight, bias, dtype), act_fn),
    )


def test_gated_linear_equals_its_reference(device):
    x, weight, bias = problem(torch.Generator(), 17, 192, 77, torch.float32)
    assert_rounds_alike(
        run_on(device, ops.gated_linear, x, device.weights.pack(weight.clone()), bias, 192, "silu"),
        ops.gated_linear.reference(x, ops.unpacked_weight(weight), bias, 192, "silu"),
    )


@given(generators, n_sizes, k_sizes, float_types, st.booleans())
def test_embedding_reads_the_packed_weight(device, generator, n, k, dtype, compress):
    device = cpu(device.instruction_set, compress=compress)
    weight = normal(generator, n, k, dtype=dtype)
    ids = torch.randint(n, (9,), generator=generator)
    arguments = n, k, dtype, None
    assert_same_bits(
        run_on(device, ops.embedding, ids, device.weights.pack(weight.clone()), *arguments),
        ops.embedding.reference(ids, ops.unpacked_weight(weight), *arguments),
    )


@given(generators, m_sizes, st.integers(32, 200), st.sampled_from([64, 95, 1056, 2111]))
def test_a_compressed_weight_gives_the_bits_of_a_plain_one(device, generator, m, n, k):
    x, weight, bias = problem(generator, m, n, k, torch.bfloat16)
    weight[torch.rand(weight.shape, generator=generator) < 5e-4] *= 2.0**-40
    compressing = cpu(device.instruction_set, compress=True)
    assert compressing.weights.pack(weight.clone()).format == "bf16_12"
    assert_same_bits(run_linear(compressing, x, weight, bias), run_linear(device, x, weight, bias))


def test_every_bit_pattern_survives_compression(device):
    all_values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    weight = normal(torch.Generator(), 32, 2**15, dtype=torch.bfloat16)
    weight[:, :2048] = all_values.view(32, 2048)
    compressing = cpu(device.instruction_set, compress=True)
    packed = compressing.weights.pack(weight.clone())
    assert packed.format == "bf16_12"
    restored = run_on(
        compressing, ops.embedding, torch.arange(32), packed, *weight.shape, weight.dtype, None
    )
    assert_same_bits(restored, weight)


@pytest.mark.parametrize("m", [1, 30])
def test_nan_and_infinity_reach_the_product_from_a_compressed_weight(device, m):
    weight = normal(torch.Generator(), 32, 512, dtype=torch.bfloat16)
    weight[3, 100], weight[4, 200], weight[5, 511] = torch.nan, torch.inf, -torch.inf
    x = torch.ones(m, 512, dtype=torch.bfloat16)
    product = run_linear(cpu(device.instruction_set, compress=True), x, weight)
    assert product[:, 3].isnan().all()
    assert (product[:, 4:6] == torch.tensor([torch.inf, -torch.inf])).all()
    assert product[:, 6:].isfinite().all()


def test_compression_saves_nearly_a_quarter():
    weight = normal(torch.Generator(), 256, 1024, dtype=torch.bfloat16, scale=0.02)
    assert (
        sum(part.nbytes for part in cpu(compress=True).weights.pack(weight).tensors())
        < 0.77 * 2**19
    )


def test_a_weight_with_many_escapes_stays_uncompressed():
    bits = torch.randint(-(2**15), 2**15, (64, 64), generator=torch.Generator(), dtype=torch.int16)
    assert cpu(compress=True).weights.pack(bits.view(torch.bfloat16)).format == "float"


def test_packing_leaves_the_memory_around_a_matrix_alone():
    around = torch.ones(3, 64, 1000)
    cpu().weights.pack(around[1])
    assert (around[::2] == 1).all()
