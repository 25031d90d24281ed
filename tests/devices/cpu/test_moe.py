"""The CPU's MoE routing and expert kernels, against their references."""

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
from tests.support.matrices import QUANT_FORMATS, packed, quant_specs
from vllm_piton import ops
from vllm_piton.ops.moe import SCORINGS
from vllm_piton.quant.matrix import ActivationQuant


@st.composite
def routings(draw):
    """Draw the number of experts, and the arguments of `ops.moe_route` after the logits."""
    num_groups, group_size = draw(
        st.sampled_from([(1, 1), (1, 5), (1, 64), (4, 1), (3, 7), (8, 32)])
    )
    topk_groups = draw(st.integers(1, num_groups))
    correction_bias = (
        normal(draw(generators), num_groups * group_size, scale=0.3)
        if draw(st.booleans())
        else None
    )
    top_k = draw(st.integers(1, min(8, topk_groups * group_size)))
    flags = draw(st.tuples(st.sampled_from(list(SCORINGS)), st.booleans()))
    return num_groups * group_size, (
        correction_bias,
        top_k,
        num_groups,
        topk_groups,
        *flags,
        2.5,
        None,
    )


@given(routings(), generators, float_types, st.sampled_from([1, 5, 40]))
def test_moe_route_equals_its_reference(device, routing, generator, dtype, num_tokens):
    num_experts, options = routing
    logits = strided(normal(generator, num_tokens, num_experts, dtype=dtype))
    topk_weights, topk_ids = run_on(device, ops.moe_route, logits, *options)
    expected_weights, expected = ops.moe_route.reference(logits, *options)
    assert torch.equal(topk_ids, expected)
    assert_rounds_alike(topk_weights, expected_weights, absolute=1e-6)


@given(routings(), st.sampled_from([torch.nan, torch.inf, -torch.inf]))
def test_any_logits_give_distinct_experts(device, routing, value):
    num_experts, options = routing
    (topk_ids,) = run_on(device, ops.moe_route, torch.full((1, num_experts), value), *options)[
        1
    ].tolist()
    assert len(set(topk_ids) & set(range(num_experts))) == options[1]


GATES = (
    ("silu", 0.0, 0.0),
    ("quick_gelu", 0.75, 1.0),
    ("gelu", 1.0, 0.0),
    ("swiglustep", 0.5, 0.0),
    ("situ", 1.5, 2.5),
    ("relu2_no_mul", 0.0, 0.0),
)


@dataclass
class Layer:
    """The arguments of one `ops.moe_experts` call."""

    x: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    weights: list
    biases: list
    rest: tuple
    # The further arguments of `ops.moe_experts_with_lora`.
    lora: tuple = ()

    def run(self, device, tokens=slice(None)):
        """Return the layer's output for `tokens`. Without a `device` the reference runs."""
        gate_up, down = (
            packed(device, stack) if device else ops.unpacked_weight(stack)
            for stack in self.weights
        )
        inputs = self.x[tokens], self.topk_weights[tokens], self.topk_ids[tokens]
        with ops.use_kernels(device.kernels if device else {}):
            arguments = *inputs, gate_up, self.biases[0], down, self.biases[1], *self.rest
            if self.lora:
                return ops.moe_experts_with_lora(*arguments, *self.lora[:-1], self.lora[-1][tokens])
            return ops.moe_experts(*arguments)


@st.composite
def layers(draw, format):
    generator, dtype = draw(generators), draw(float_types)
    num_experts, num_tokens = (
        draw(st.sampled_from([1, 3, 9])),
        draw(st.sampled_from([1, 2, 17, 300])),
    )
    hidden_size, intermediate_size = (
        draw(st.sampled_from([8, 64, 300])),
        draw(st.sampled_from([5, 32, 72])),
    )
    gate = draw(st.sampled_from(GATES))
    num_slices = 1 if gate[0].endswith(ops.UNGATED) else 2
    padded_size = intermediate_size + -intermediate_size % ops.GATE_MULTIPLE
    shapes = (
        (num_experts, num_slices * padded_size, hidden_size),
        (num_experts, hidden_size, intermediate_size),
    )
    if format:
        weights = [draw(quant_specs(format)).stack(generator, *shape) for shape in shapes]
    else:
        weights = [
            normal(generator, *shape, dtype=dtype, scale=shape[-1] ** -0.5) for shape in shapes
        ]
    biases = [normal(generator, *shape[:2]) if draw(st.booleans()) else None for shape in shapes]
    # The ids include -1, which is no expert.
    topk_ids = (
        torch.rand(num_tokens, num_experts + 1, generator=generator).argsort()[:, :3].int() - 1
    )
    x = strided(normal(generator, num_tokens, hidden_size, dtype=dtype))
    topk_weights = torch.rand(topk_ids.shape, generator=generator)
    return Layer(
        x, topk_weights, topk_ids, weights, biases, (num_experts, intermediate_size, *gate)
    )


@pytest.mark.parametrize("format", [None, *QUANT_FORMATS])
@given(data=st.data())
def test_experts_equal_their_reference(device, format, data):
    layer = data.draw(layers(format))
    out, expected = layer.run(device).float(), layer.run(None).float()
    # An intermediate activation at a tie may round the other way, to its dtype and then to int8.
    rounded = format and layer.weights[1].act_quant is not ActivationQuant.NONE
    step = max(torch.finfo(layer.x.dtype).eps, 1 / 127 if rounded else 1e-3 if format else 1e-5)
    # The weights give sums of about unit variance, however small these few happen to be.
    error, peak = (out - expected).abs(), expected.abs().max().clamp(min=4)
    assert error.max() <= 2 * step * peak
    assert len(out) < 17 or error.mean() <= step * peak / 30


@pytest.mark.parametrize("format", [None, "int4"])
@given(data=st.data(), threads=st.sampled_from([1, 3]))
def test_a_token_has_the_same_bits_in_any_batch_and_weight_layout(device, format, data, threads):
    layer = data.draw(layers(format))
    token = data.draw(st.integers(0, len(layer.x) - 1))
    compressing = cpu(device.instruction_set, threads, compress=True)
    together = layer.run(device)
    assert_same_bits(layer.run(compressing), together)
    assert_same_bits(layer.run(compressing, slice(token, token + 1)), together[token : token + 1])


@given(layers(None), generators, st.data())
def test_experts_with_lora_equal_their_reference_in_any_batch(device, layer, generator, data):
    (num_experts, n, hidden_size), size = layer.weights[0].shape, layer.rest[1]
    count, num_slices = 2 * num_experts, 1 if layer.rest[2].endswith(ops.UNGATED) else 2
    ranks = torch.randint(0, 9, (count,), generator=generator).int()
    used = (torch.arange(8) < ranks[:, None])[..., None]
    sizes = (num_slices, hidden_size), (1, n), (1, size), (1, hidden_size)
    matrices = (
        normal(
            generator,
            count,
            8 * slices,
            width,
            dtype=layer.x.dtype,
            scale=0.5 * max(width, 8) ** -0.5,
        )
        * used.repeat(1, slices, 1)
        for slices, width in sizes
    )
    layer.lora = (
        *matrices,
        ranks,
        torch.randint(-1, 2, layer.x.shape[:1], generator=generator).int(),
    )
    out, expected = layer.run(device), layer.run(None).float()
    step = max(torch.finfo(layer.x.dtype).eps, 1e-5)
    assert (out.float() - expected).abs().max() <= 2 * step * expected.abs().max().clamp(min=4)
    token = data.draw(st.integers(0, len(layer.x) - 1))
    assert_same_bits(layer.run(device, slice(token, token + 1)), out[token : token + 1])


def test_a_stack_of_bfloat16_experts_takes_12_bits_a_weight():
    stack = normal(torch.Generator(), 4, 64, 512, dtype=torch.bfloat16)
    assert (
        sum(part.nbytes for part in packed(cpu(compress=True), stack).tensors())
        < 0.78 * stack.nbytes
    )
