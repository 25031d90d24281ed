"""Runs MC2's MoE dispatch and combine as one of 16 emulated NPU ranks, each with one expert."""

import os

import torch
from torch import distributed

from tests.support.ascend.state import npu_state
from tests.support.npu import npu
from vllm_piton import ops
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.quant.matrix import stack_matrices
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
