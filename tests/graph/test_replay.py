"""Graph replay on the CPU: native nodes, host fallbacks, constant folding and the memory plan."""

import gc
from itertools import combinations

import pytest
import torch

from tests.support.graphs import CAPACITY, WIDTH, Pass
from tests.support.kernels import FLOAT_TYPES, assert_same_bits, cpu, normal
from vllm_piton import ops


@torch.library.custom_op("piton_tests::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_arithmetic_runs_natively_with_torchs_bits(dtype):
    bias, scale = normal(torch.Generator(), WIDTH, dtype=dtype), torch.tensor(1.2345)

    def function(x, _):
        x = (x * 0.3 + 0.7) / 1.7 - bias
        x = (-x * scale + scale).mul_(x)
        halves = x.view(-1, 2, 32)
        return (halves.contiguous() + halves[:, :1]).float()[:, :, :20].clone()

    graphed = Pass(function, dtype)
    assert graphed.graphed.host_nodes == []
    graphed.assert_replay_equals_eager()


def test_an_operator_without_a_kernel_stays_on_the_host():
    graphed = Pass(lambda x, _: ops.rms_norm(unknown(x * 2).erf(), None, 1e-5) + 1)
    assert [(node.name, node.why_on_host) for node in graphed.graphed.host_nodes] == [
        ("piton_tests::unknown", "Piton has no kernel for it"),
        ("aten::erf", "Piton has no kernel for it"),
    ]
    assert len(graphed.covered) == CAPACITY
    graphed.assert_replay_equals_eager()


def test_constants_are_folded_and_functions_of_the_position_become_tables():
    weight = torch.rand(WIDTH)

    def function(x, positions):
        x.sin()
        return x * (weight.exp() + 1) * (positions[:, None] * weight).cos()

    graphed = Pass(function)
    assert graphed.names == ["aten::mul.Tensor", "aten::embedding", "aten::mul.Tensor"]
    graphed.assert_replay_equals_eager()


def test_a_function_of_several_positions_is_no_table():
    weight = torch.rand(WIDTH)
    graphed = Pass(lambda x, positions: x * (positions.cumsum(0)[:, None] * weight).cos())
    assert "aten::embedding" not in graphed.names
    graphed.assert_replay_equals_eager()


def test_random_numbers_differ_at_every_replay():
    graphed = Pass(lambda x, _: x * torch.rand(WIDTH)).graphed
    assert not torch.equal(graphed(1).clone(), graphed(1))


def test_a_replay_reads_only_storage_that_its_plan_keeps_alive():
    params = {"weight": cpu().weights.pack(torch.rand(WIDTH, WIDTH)), "bias": torch.rand(WIDTH)}
    graphed = Pass(lambda x, _: ops.linear(x, params["weight"], params["bias"], WIDTH, x.dtype))
    expected = graphed.graphed(5).clone()
    params["bias"].data = torch.zeros(WIDTH)
    params.clear()
    gc.collect()
    litter = [torch.full((WIDTH,), torch.nan) for _ in range(1000)]
    assert_same_bits(graphed.graphed(5), expected)
    del litter


def test_the_arena_reuses_memory_but_never_of_a_live_buffer():
    def function(x, _):
        kept = x * 2
        for _ in range(30):
            x = x + kept
        return x * kept

    graphed = Pass(function)
    plan = graphed.graphed.plan
    assert plan.arena.nbytes < 3.1 * CAPACITY * WIDTH * 4
    for node in plan.graph.nodes:
        tensors = [plan.tensor(view, CAPACITY) for view in {*node.reads, *node.creates}]
        for first, second in combinations(tensors, 2):
            assert abs(first.data_ptr() - second.data_ptr()) >= first.nbytes
    graphed.assert_replay_equals_eager()


def test_device_print_prints_at_each_replay_and_not_while_capturing(capsys):
    def function(x, _):
        ops.device_print("doubled", x[:, 0] * 2)
        return x + 1

    graphed = Pass(function)
    assert capsys.readouterr().out == ""
    graphed.x[1] = 4
    graphed.graphed(1), graphed.graphed(2)
    assert capsys.readouterr().out == "doubled: tensor([2.])\ndoubled: tensor([2., 8.])\n"
