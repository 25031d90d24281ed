from dataclasses import dataclass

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
from vllm_piton.ops.moe import SCORINGS
from vllm_piton.quant.matrix import ActivationQuant


@st.composite
def routings(draw):
    groups, size = draw(st.sampled_from([(1, 1), (1, 5), (1, 64), (4, 1), (3, 7), (8, 32)]))
    top_groups = draw(st.integers(1, groups))
    correction = normal(draw(generators), groups * size, scale=0.3) if draw(st.booleans()) else None
    top_k = draw(st.integers(1, min(8, top_groups * size)))
    flags = draw(st.tuples(st.sampled_from(list(SCORINGS)), st.booleans()))
    return groups * size, (correction, top_k, groups, top_groups, *flags, 2.5, None)


@given(routings(), generators, float_types, st.sampled_from([1, 5, 40]))
def test_route_equals_its_reference(device, routing, generator, dtype, rows):
    count, options = routing
    logits = strided(normal(generator, rows, count, dtype=dtype))
    shares, chosen = run_on(device, ops.moe_route, logits, *options)
    expected_shares, expected = ops.moe_route.reference(logits, *options)
    assert torch.equal(chosen, expected)
    assert_rounds_alike(shares, expected_shares, absolute=1e-6)


@given(routings(), st.sampled_from([torch.nan, torch.inf, -torch.inf]))
def test_any_logits_give_distinct_experts(device, routing, value):
    count, options = routing
    (chosen,) = run_on(device, ops.moe_route, torch.full((1, count), value), *options)[1].tolist()
    assert len(set(chosen) & set(range(count))) == options[1]


@dataclass
class Layer:
    x: torch.Tensor
    shares: torch.Tensor
    chosen: torch.Tensor
    weights: list
    biases: list
    rest: tuple

    def run(self, device, rows=slice(None)):
        """On the reference if there is no device."""
        gate_up, down = (
            packed(device, each) if device else ops.unpacked_weight(each) for each in self.weights
        )
        inputs = self.x[rows], self.shares[rows], self.chosen[rows]
        with ops.use_kernels(device.kernels if device else {}):
            return ops.moe_experts(
                *inputs, gate_up, self.biases[0], down, self.biases[1], *self.rest
            )


@st.composite
def layers(draw, codes):
    generator, dtype = draw(generators), draw(float_types)
    count, rows = draw(st.sampled_from([1, 3, 9])), draw(st.sampled_from([1, 2, 17, 300]))
    width, inner = draw(st.sampled_from([8, 64, 300])), draw(st.sampled_from([5, 32, 72]))
    shapes = (count, 2 * (inner + -inner % ops.GATE_MULTIPLE), width), (count, width, inner)
    if codes:
        weights = [draw(quantized_kinds(codes)).stack(generator, *shape) for shape in shapes]
    else:
        weights = [normal(generator, *each, dtype=dtype, scale=each[-1] ** -0.5) for each in shapes]
    biases = [normal(generator, *each[:2]) if draw(st.booleans()) else None for each in shapes]
    # Among them -1, which is no expert.
    chosen = torch.rand(rows, count + 1, generator=generator).argsort()[:, :3].int() - 1
    gate = draw(
        st.sampled_from([("silu", 0.0, 0.0), ("quick_gelu", 0.75, 1.0), ("gelu", 1.0, 0.0)])
    )
    x = strided(normal(generator, rows, width, dtype=dtype))
    shares = torch.rand(chosen.shape, generator=generator)
    return Layer(x, shares, chosen, weights, biases, (count, inner, *gate))


@pytest.mark.parametrize("codes", [None, *CODES])
@given(data=st.data())
def test_experts_equal_their_reference(device, codes, data):
    layer = data.draw(layers(codes))
    out, expected = layer.run(device).float(), layer.run(None).float()
    # A hidden element at a tie may round the other way, to its type and then to int8.
    rounded = codes and layer.weights[1].act_quant is not ActivationQuant.NONE
    step = max(torch.finfo(layer.x.dtype).eps, 1 / 127 if rounded else 1e-3 if codes else 1e-5)
    # The weights give sums of about unit variance, however small these few happen to be.
    error, peak = (out - expected).abs(), expected.abs().max().clamp(min=4)
    assert error.max() <= 2 * step * peak
    assert len(out) < 17 or error.mean() <= step * peak / 30


@pytest.mark.parametrize("codes", [None, "int4"])
@given(data=st.data(), threads=st.sampled_from([1, 3]))
def test_a_row_has_the_same_bits_in_any_batch_and_storage(device, codes, data, threads):
    layer = data.draw(layers(codes))
    row = data.draw(st.integers(0, len(layer.x) - 1))
    compressing = cpu(device.instruction_set, threads, compress=True)
    together = layer.run(device)
    assert_same_bits(layer.run(compressing), together)
    assert_same_bits(layer.run(compressing, slice(row, row + 1)), together[row : row + 1])


def test_a_stack_of_bfloat16_experts_takes_12_bits_a_weight():
    stack = normal(torch.Generator(), 4, 64, 512, dtype=torch.bfloat16)
    assert (
        sum(part.nbytes for part in packed(cpu(compress=True), stack).tensors())
        < 0.78 * stack.nbytes
    )
