"""Runs MC2's MoE dispatch and combine, plain or fused, as one of several emulated NPU ranks."""

import os
from unittest import mock

import torch
from torch import distributed

from tests.support.ascend.state import npu_state
from tests.support.npu import npu
from vllm_piton import ops
from vllm_piton.devices.ascend import fused_mc2
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.parallel.expert_parallel import ExpertExchange, ExpertGroups, ExpertMap
from vllm_piton.parallel.layout import ParallelLayout
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.quant.matrix import stack_matrices
from vllm_piton.selftest import expert_parallel
from vllm_piton.selftest.compare import Bench
from vllm_piton.selftest.gemm import matrix

RANKS, HIDDEN_SIZE, INTERMEDIATE_SIZE = 16, 1024, 32


def error_on(chip, hierarchical, format, max_num_tokens, rank):
    """Return this rank's error against the reference with all experts, and the vendor's calls.

    With `max_num_tokens`, the ranks have different numbers of tokens.
    """
    os.environ["HCCL_BUFFSIZE"] = "512"
    device = npu(chip, enable_mc2_hierarchy_comm=hierarchical)
    bench, group = Bench(device, torch.bfloat16), distributed.new_group(backend="hccl")
    group_name = group.group_name
    shapes = (2 * INTERMEDIATE_SIZE, HIDDEN_SIZE), (HIDDEN_SIZE, INTERMEDIATE_SIZE)
    all_experts = [[matrix(bench, format, *shape) for _ in range(RANKS)] for shape in shapes]
    usage = WeightUsage(torch.bfloat16, WeightRole.EXPERTS)
    local_weights = [
        device.weights.pack(stack_matrices(matrices[rank : rank + 1]), usage)
        for matrices in all_experts
    ]

    bench.generator.manual_seed(rank)
    num_tokens = 2 + rank % (max_num_tokens - 1) if max_num_tokens else 5
    x, topk_weights = (
        bench.normal(num_tokens, HIDDEN_SIZE),
        torch.rand(num_tokens, 3, generator=bench.generator),
    )
    # No token takes the last expert, and the last token is padding.
    topk_ids = torch.rand(num_tokens, RANKS - 1, generator=bench.generator).argsort()[:, :3].int()
    positions = torch.tensor([*range(num_tokens - 1), -1])[:, None]
    identity = torch.arange(RANKS).int()[:, None]
    physical_to_local = torch.arange(RANKS).int()[:, None].eq(rank).int() - 1
    gate = INTERMEDIATE_SIZE, "silu", 0.0, 0.0
    with ops.use_kernels(device.kernels):
        inputs = (tensor.to("npu") for tensor in (x, topk_weights, topk_ids))
        stacks = local_weights[0], None, local_weights[1], None, 1, *gate
        tables = (tensor.to("npu") for tensor in (positions, identity, physical_to_local))
        result = ops.moe_all_to_all(
            *inputs, *stacks, *tables, True, None, None, max_num_tokens, RANKS, group_name
        ).cpu()
    up, down = (ops.unpacked_weight(stack_matrices(matrices)) for matrices in all_experts)
    expected = ops.moe_experts.reference(
        x, topk_weights, topk_ids, up, None, down, None, RANKS, *gate
    )
    return float((result - expected)[:-1].abs().max() / expected.abs().max()), set(+npu_state.calls)


def fused_errors(rank):
    """Run fused MC2 as one of 8 ranks: the self-test's check, and then with DP 4 and TP 2.

    Return whether the check passed, each step's error, and how often the operator ran.
    """
    device = npu("A3")
    bench = Bench(device, torch.bfloat16)
    passed = expert_parallel.fused(bench, Ranks(ParallelLayout(tp_size=8), device)).passed
    ranks = Ranks(ParallelLayout(tp_size=2, dp_size=4, use_ep=True), device)
    fused, errors = (ranks.new_group("fused_experts", 0).name, 16), []
    bench.generator.manual_seed(0)
    shapes = (2 * INTERMEDIATE_SIZE, HIDDEN_SIZE), (HIDDEN_SIZE, INTERMEDIATE_SIZE)
    up, down = (bench.normal(16, *shape) / shape[1] ** 0.5 for shape in shapes)
    usage = WeightUsage(torch.bfloat16, WeightRole.EXPERTS)
    local = [device.weights.pack(x[2 * rank : 2 * rank + 2], usage) for x in (up, down)]
    placement = ExpertMap([[2 * r, 2 * r + 1] for r in range(8)], rank, device.torch_device)
    groups = ExpertGroups(ranks.tp_group, ranks.dp_group, ranks.tp_group)
    exchange, gate = (
        ExpertExchange(groups, placement, 0, fused),
        (INTERMEDIATE_SIZE, "silu", 0.0, 0.0),
    )
    bench.generator.manual_seed(ranks.dp_group.rank)
    for most in (1000, 2001, 40):
        count = most - 3 * ranks.dp_group.rank
        x, (weights, ids) = (
            bench.normal(count, HIDDEN_SIZE),
            bench.normal(count, 16).float().topk(3),
        )
        positions = torch.tensor([*range(count - 5), *[-1] * 5])[:, None]
        inputs = (tensor.to("npu") for tensor in (x, weights, ids.int()))
        with ops.use_kernels(device.kernels), mock.patch.object(fused_mc2, "_MAX_BYTES", 8 << 20):
            arguments = *inputs, local[0], None, local[1], None, 2, *gate
            part = exchange.by_all_gather(positions.to("npu"), torch.tensor([most]), *arguments)
            result = ops.all_reduce(part, ranks.tp_group.name).cpu()
        stacks = ops.unpacked_weight(up), None, ops.unpacked_weight(down), None
        expected = ops.moe_experts.reference(x, weights, ids.int(), *stacks, 16, *gate)
        errors.append(float((result - expected)[:-5].abs().max() / expected.abs().max()))
    return passed, errors, npu_state.calls["npu_alltoallv_gmm"]
