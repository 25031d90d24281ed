"""The operators' torch schemas and dispatch, and the attention references' sinks and merging."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.kernels import cpu
from tests.support.matrices import QuantSpec, packed
from vllm_piton import ops
from vllm_piton.quant.matrix import ActivationQuant

# The collectives need other ranks, and have tests of their own.
OPERATORS = [
    op for op in ops.OPERATORS if op not in (ops.device_print, ops.layer_written, *ops.COLLECTIVES)
]


def arguments(operator):
    """Return small valid arguments for `operator`."""
    x = torch.rand(3, 8)
    weight = ops.unpacked_weight(torch.rand(6, 8))
    heads = torch.rand(3, 2, 8)
    indices = torch.arange(3)
    rotation = indices, torch.rand(5, 8), False
    kv_cache = torch.rand(1, 4, 2, 8), torch.rand(1, 4, 2, 8), None, None
    per_head = [ops.unpacked_weight(torch.rand(2, 8, 8))] * 3
    layout = [torch.tensor(ints, dtype=torch.int32) for ints in ([0, 3], [4], [[0]])]
    ones, zeros = torch.ones(3), torch.zeros(3, dtype=torch.int32)
    entries, contexts = torch.rand(1, 4, 1, 8), (zeros, zeros + 4, layout[2])
    gate_up, down = (ops.unpacked_weight(torch.rand(3, *sides)) for sides in ((64, 8), (8, 5)))
    routing = ones[:, None], indices.int()[:, None]
    experts = x, *routing, gate_up, None, down, None, 3, 5, "silu", 0.0, 0.0
    return {
        ops.linear: (x, weight, None, 6, torch.float16),
        ops.gated_linear: (x, weight, None, 6, "silu"),
        ops.embedding: (indices, weight, 6, 8, torch.float32, 1),
        ops.map_experts: (
            indices.int()[:, None],
            indices.int()[:, None],
            indices[:, None],
            indices.clone(),
        ),
        ops.activation: (x, "gelu"),
        ops.gated_activation: (x, "silu"),
        ops.rms_norm: (x, None, 1e-5),
        ops.add_rms_norm: (x, x + 1, None, 1e-5),
        ops.layer_norm: (x, None, None, 1e-5),
        ops.rotary: (heads, heads[:, :1] + 1, *rotation),
        ops.write_kv_cache: (heads, heads, *kv_cache, indices),
        ops.rope_write_kv_cache: (heads, heads, *rotation, heads, *kv_cache, indices),
        ops.paged_attention: (
            heads + 1,
            None,
            heads,
            *kv_cache,
            *layout,
            1.0,
            0,
            0.0,
            None,
            None,
            True,
        ),
        ops.mla_attention: (
            heads + 1,
            None,
            heads,
            heads,
            *kv_cache,
            *layout,
            *per_head,
            8,
            1.0,
            0,
            True,
        ),
        ops.merge_attention: (heads + 1, None, torch.rand(3, 4, 2, 8), torch.rand(3, 4, 2)),
        ops.moe_route: (x, None, 2, 4, 2, "sigmoid", True, 1.0, None),
        ops.linear_by_head: (heads, per_head[0], 8),
        ops.apply_lora: (
            x + 1,
            x,
            *torch.rand(2, 1, 8, 8),
            zeros[:1],
            torch.tensor([0, 8]),
            zeros,
        ),
        ops.dense_attention: (heads + 1, heads, heads, heads, layout[0], 1.0, 0),
        ops.write_dsa_cache: (heads[:, :1], None, entries, None, None, indices),
        ops.indexer_topk: (heads, torch.rand(3, 2), entries, None, *contexts, 2),
        ops.expand_pools: (zeros[:, None], contexts[1], 2),
        ops.dsa_attention: (
            heads + 1,
            None,
            heads,
            None,
            entries,
            None,
            None,
            *contexts,
            None,
            0,
            0,
            1,
            1,
            1.0,
            None,
        ),
        ops.block_topk: (heads, entries, None, *contexts, 1, 1, 2),
        ops.block_sparse_attention: (
            heads + 1,
            heads,
            *kv_cache,
            *contexts,
            zeros.new_zeros(3, 2, 1),
            4,
            1.0,
        ),
        ops.compress_kv: (torch.rand(3, 4), entries, *contexts, torch.rand(2, 4)),
        ops.causal_conv1d: (x, x, None, torch.rand(1, 16), indices, zeros, zeros, "silu"),
        ops.ssm_scan: (
            heads,
            heads,
            heads,
            -x[:, :2],
            None,
            torch.rand(1, 128),
            layout[0],
            zeros,
            zeros,
            1.0,
            True,
            1,
        ),
        ops.hyper_connection_pre: (heads, torch.rand(8, 16), ones, x[0], 1e-6, 1e-6, 2),
        ops.hyper_connection_post: (heads, x, torch.rand(3, 6)),
        ops.moe_experts: experts,
        ops.moe_experts_with_lora: (
            *experts,
            *(torch.rand(3, *sides) for sides in ((16, 8), (8, 64), (8, 5), (8, 8))),
            zeros + 8,
            zeros,
        ),
        ops.bias_logits: (x, indices.int() * 0, x, indices[:1], torch.ones(1)),
        ops.restrict_logits: (x, indices.int() * 0, torch.ones(1, 8).int(), indices, torch.ones(3)),
        ops.processed_logits: (x, indices, torch.ones(3), indices, torch.ones(3), torch.zeros(3)),
        ops.penalize: (x, indices.int(), indices.int().repeat(3, 1), torch.rand(3, 3)),
        ops.sample: (x, ones, indices, ones, ones, indices, indices),
    }[operator]


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda op: op.name)
def test_the_schema_and_the_shape_function_describe_the_reference(operator):
    args = arguments(operator)
    flat = ops.flatten_args(operator.overload, args)
    torch.library.opcheck(operator.overload, flat, test_utils="test_schema")
    with FakeTensorMode() as mode:
        fake = operator.overload(*tree_map_only(torch.Tensor, mode.from_tensor, flat))

    def describe(results):
        return [
            (result.shape, result.dtype) for result in tree_leaves(results) if result is not None
        ]

    assert describe(fake) == describe(operator(*args))


def test_the_cpu_has_a_kernel_for_every_operator():
    # The MoE exchanges run as the operators that compose them, and the last as its reference.
    composed = {ops.moe_all_gather, ops.moe_all_to_all, ops.processed_logits}
    expected = {*OPERATORS, *ops.COLLECTIVES} - composed
    assert set(cpu().kernels) == {op.name for op in expected}


def test_an_operator_without_a_kernel_runs_as_its_reference():
    x = torch.rand(2, 3)
    with ops.use_kernels({"activation": lambda x, act_fn: -x}):
        assert torch.equal(ops.activation(x, "silu"), -x)
        assert torch.equal(ops.rms_norm(x, None, 1.0), ops.rms_norm.reference(x, None, 1.0))
    assert torch.equal(ops.activation(x, "silu"), functional.silu(x))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_kernel_receives_the_weight_record_that_was_passed(is_packed, is_quantized):
    spec = QuantSpec("int4", 32, ActivationQuant.STATIC, True, False, torch.float16)
    matrix = spec.matrix(torch.Generator(), 40, 64) if is_quantized else torch.rand(40, 64)
    weight = packed(cpu(), matrix) if is_packed else ops.unpacked_weight(matrix)
    received = []
    with ops.use_kernels({"linear_by_head": lambda x, weight, _: received.append(weight) or -x}):
        ops.linear_by_head(torch.ones(1), weight=weight, out_features=40)
    assert type(received[0]) is type(weight)
    for name, value in vars(weight).items():
        field = getattr(received[0], name)
        assert field is value if torch.is_tensor(value) else field == value


def test_a_reference_refuses_a_weight_that_a_device_packed():
    with pytest.raises(TypeError, match="packed as float"):
        ops.linear(torch.ones(1, 32), packed(cpu(), torch.ones(32, 32)), None, 32, torch.float32)


def test_a_sink_is_one_more_key_with_a_value_of_zero():
    query, keys, values, sinks = torch.randn(1, 2, 8), *torch.randn(2, 1, 4, 2, 8), torch.randn(2)
    out, log_sum_exp = torch.empty(1, 2, 8), torch.empty(1, 2)
    layout = [torch.tensor(ints, dtype=torch.int32) for ints in ([0, 1], [4], [[0]])]
    ops.paged_attention(
        out, log_sum_exp, query, keys, values, None, None, *layout, 0.5, 0, 0.0, sinks, None, True
    )
    for head in range(2):
        scores = torch.cat((keys[0, :, head] @ query[0, head] * 0.5, sinks[head, None]))
        torch.testing.assert_close(out[0, head], scores.softmax(0)[:-1] @ values[0, :, head])
        torch.testing.assert_close(log_sum_exp[0, head], scores.logsumexp(0))


def test_merged_parts_are_attention_over_all_their_keys():
    query, keys, values = torch.randn(3, 2, 8), *torch.randn(2, 3, 4, 2, 8)
    results, partial_lse = torch.empty(3, 3, 2, 8), torch.empty(3, 3, 2)
    for part, length in enumerate((4, 0, 2)):
        layout = [torch.tensor(ints, dtype=torch.int32) for ints in ([0, 3], [length], [[part]])]
        arguments = query, keys, values, None, None, *layout, 0.5, 0, 0.0, None, None, False
        ops.paged_attention(results[:, part], partial_lse[:, part], *arguments)
    ops.merge_attention(out := torch.empty(3, 2, 8), None, results, partial_lse)
    seen = (torch.cat((x[0], x[2, :2])).transpose(0, 1) for x in (keys, values))
    expected = functional.scaled_dot_product_attention(query.transpose(0, 1), *seen, scale=0.5)
    torch.testing.assert_close(out, expected.transpose(0, 1))
