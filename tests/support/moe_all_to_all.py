"""One rank of sixteen on the emulation, with one expert."""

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

RANKS, WIDTH, INNER = 16, 1024, 32


def error_on(chip, hierarchical, format, most, rank):
    """Against one device that has all the experts. Also returns the operators called.

    With `most`, the ranks have different numbers of rows.
    """
    os.environ["HCCL_BUFFSIZE"] = "512"
    device = npu(chip, enable_mc2_hierarchy_comm=hierarchical)
    bench, group = Bench(device, torch.bfloat16), distributed.new_group(backend="hccl")
    name = group.group_name
    shapes = (2 * INNER, WIDTH), (WIDTH, INNER)
    whole = [[matrix(bench, format, *sides) for _ in range(RANKS)] for sides in shapes]
    usage = WeightUsage(torch.bfloat16, WeightRole.EXPERTS)
    own = [device.weights.pack(stack_matrices(each[rank : rank + 1]), usage) for each in whole]

    bench.generator.manual_seed(rank)
    count = 2 + rank % (most - 1) if most else 5
    x, shares = bench.normal(count, WIDTH), torch.rand(count, 3, generator=bench.generator)
    # No row takes the last expert, and the last row is padding.
    chosen = torch.rand(count, RANKS - 1, generator=bench.generator).argsort()[:, :3].int()
    chosen[-1] = -1
    slots = torch.arange(RANKS).int()[:, None].eq(rank).int() - 1
    gate = INNER, "silu", 0.0, 0.0
    with ops.use_kernels(device.kernels):
        rows = (each.to("npu") for each in (x, shares, chosen))
        stacks = own[0], None, own[1], None, 1, *gate
        result = ops.moe_all_to_all(*rows, *stacks, most, slots.to("npu"), RANKS, name).cpu()
    up, down = (ops.unpacked_weight(stack_matrices(each)) for each in whole)
    expected = ops.moe_experts.reference(x, shares, chosen, up, None, down, None, RANKS, *gate)
    return float((result - expected)[:-1].abs().max() / expected.abs().max()), set(+npu_state.calls)
