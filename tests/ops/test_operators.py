"""The operators as torch sees them, and the one reference that is not a plain formula."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.kernels import cpu
from vllm_piton import ops

OPERATORS = [each for each in vars(ops).values() if isinstance(each, ops.Operator)]
# The collectives need other ranks, and have tests of their own.
OPERATORS = [
    each
    for each in OPERATORS
    if each not in (ops.device_print, ops.layer_written, *ops.COLLECTIVES)
]


def arguments(operator):
    x = torch.rand(3, 8)
    weight = [torch.rand(6, 8)]
    heads = torch.rand(3, 2, 8)
    rows = torch.arange(3)
    rotation = rows, torch.rand(5, 8), False
    cache = torch.rand(1, 4, 2, 8), torch.rand(1, 4, 2, 8), None, None
    per_head = [[torch.rand(2, 8, 8)]] * 3
    layout = [torch.tensor(each, dtype=torch.int32) for each in ([0, 3], [4], [[0]])]
    ones, zeros = torch.ones(3), torch.zeros(3, dtype=torch.int32)
    entries, looks = torch.rand(1, 4, 1, 8), (zeros, zeros + 4, layout[2])
    return {
        ops.linear: (x, weight, None, 6, torch.float16),
        ops.gated_linear: (x, weight, None, 6, "silu"),
        ops.embedding: (rows, weight, 6, 8, torch.float32, 1),
        ops.map_experts: (rows.int()[:, None], rows.int()[:, None], rows[:, None], rows.clone()),
        ops.activation: (x, "gelu"),
        ops.gated_activation: (x, "silu"),
        ops.rms_norm: (x, None, 1e-5),
        ops.add_rms_norm: (x, x + 1, None, 1e-5),
        ops.layer_norm: (x, None, None, 1e-5),
        ops.rotary: (heads, heads[:, :1] + 1, *rotation),
        ops.write_kv_cache: (heads, heads, *cache, rows),
        ops.rope_write_kv_cache: (heads, heads, *rotation, heads, *cache, rows),
        ops.paged_attention: (
            heads + 1,
            None,
            heads,
            *cache,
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
            *cache,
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
        ops.write_dsa_cache: (heads[:, :1], None, entries, None, None, rows),
        ops.indexer_topk: (heads, torch.rand(3, 2), entries, None, *looks, 2),
        ops.dsa_attention: (
            heads + 1,
            None,
            heads,
            None,
            entries,
            None,
            None,
            *looks,
            None,
            0,
            0,
            1,
            1,
            1.0,
            None,
        ),
        ops.compress_kv: (torch.rand(3, 4), entries, *looks, torch.rand(2, 4)),
        ops.causal_conv1d: (x, x, None, torch.rand(1, 16), rows, zeros, zeros, "silu"),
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
        ops.moe_experts: (
            x,
            ones[:, None],
            rows.int()[:, None],
            [torch.rand(3, 64, 8)],
            None,
            [torch.rand(3, 8, 5)],
            None,
            3,
            5,
            "silu",
            0.0,
            0.0,
        ),
        ops.penalize: (x, rows.int(), rows.int().repeat(3, 1), torch.rand(3, 3)),
        ops.sample: (x, ones, rows, ones, ones, rows, rows),
    }[operator]


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda each: each.name)
def test_the_schema_and_the_shape_function_describe_the_reference(operator):
    given = arguments(operator)
    torch.library.opcheck(operator.overload, given, test_utils="test_schema")
    with FakeTensorMode() as mode:
        fake = operator(*tree_map_only(torch.Tensor, mode.from_tensor, given))

    def describe(results):
        return [(each.shape, each.dtype) for each in tree_leaves(results) if each is not None]

    assert describe(fake) == describe(operator(*given))


def test_the_cpu_has_a_kernel_for_every_operator():
    # The plan holds the parts of that one, which have kernels.
    expected = {*OPERATORS, *ops.COLLECTIVES} - {ops.moe_all_to_all}
    assert set(cpu().kernels) == {each.name for each in expected}


def test_an_operator_without_a_kernel_runs_as_its_reference():
    x = torch.rand(2, 3)
    with ops.use_kernels({"activation": lambda x, kind: -x}):
        assert torch.equal(ops.activation(x, "silu"), -x)
        assert torch.equal(ops.rms_norm(x, None, 1.0), ops.rms_norm.reference(x, None, 1.0))
    assert torch.equal(ops.activation(x, "silu"), functional.silu(x))


def test_a_sink_is_one_more_key_with_a_value_of_zero():
    query, keys, values, sinks = torch.randn(1, 2, 8), *torch.randn(2, 1, 4, 2, 8), torch.randn(2)
    out, log_sum_exp = torch.empty(1, 2, 8), torch.empty(1, 2)
    layout = [torch.tensor(each, dtype=torch.int32) for each in ([0, 1], [4], [[0]])]
    ops.paged_attention(
        out, log_sum_exp, query, keys, values, None, None, *layout, 0.5, 0, 0.0, sinks, None, True
    )
    for head in range(2):
        scores = torch.cat((keys[0, :, head] @ query[0, head] * 0.5, sinks[head, None]))
        torch.testing.assert_close(out[0, head], scores.softmax(0)[:-1] @ values[0, :, head])
        torch.testing.assert_close(log_sum_exp[0, head], scores.logsumexp(0))


def test_merged_parts_are_attention_over_all_their_keys():
    query, keys, values = torch.randn(3, 2, 8), *torch.randn(2, 3, 4, 2, 8)
    results, sums = torch.empty(3, 3, 2, 8), torch.empty(3, 3, 2)
    for part, length in enumerate((4, 0, 2)):
        layout = [torch.tensor(each, dtype=torch.int32) for each in ([0, 3], [length], [[part]])]
        arguments = query, keys, values, None, None, *layout, 0.5, 0, 0.0, None, None, False
        ops.paged_attention(results[:, part], sums[:, part], *arguments)
    ops.merge_attention(out := torch.empty(3, 2, 8), None, results, sums)
    seen = (torch.cat((x[0], x[2, :2])).transpose(0, 1) for x in (keys, values))
    expected = functional.scaled_dot_product_attention(query.transpose(0, 1), *seen, scale=0.5)
    torch.testing.assert_close(out, expected.transpose(0, 1))
