"""Operators that fuse a GEMM or MoE with its collectives, which a device may run as one kernel."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_piton.ops.collectives import all_gather, all_reduce, combine, dispatch, reduce_scatter
from vllm_piton.ops.linear import linear
from vllm_piton.ops.moe import map_experts, moe_experts
from vllm_piton.ops.operator import like_first, operator
from vllm_piton.ops.weight import PackedWeight


@operator(lambda *args: linear.shape(*args[:-1]), composed=True)
def linear_all_reduce(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    out_features: int,
    dtype: torch.dtype,
    group: str,
) -> Tensor:
    """Run `linear`, and sum its result [num_tokens, out_features] over the TP group."""
    return all_reduce(linear(x, weight, bias, out_features, dtype), group)


@operator(like_first, mutates=["load"], composed=True)
def moe_all_gather(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    gate_up: PackedWeight,
    gate_up_bias: Tensor | None,
    down: PackedWeight,
    down_bias: Tensor | None,
    num_experts: int,
    intermediate_size: int,
    act_fn: str,
    limit: float,
    up_constant: float,
    routing_positions: Tensor,
    logical_to_physical: Tensor,
    physical_to_local: Tensor,
    is_identity: bool,
    load: Tensor | None,
    dp_num_tokens: Tensor | None,
    fused_group: str,
    fused_min_tokens: int,
    world_size: int,
    group: str,
) -> Tensor:
    """Run this rank's experts on the tokens of all `world_size` DP ranks, and sum over the ranks.

    The arguments are as for `moe_all_to_all`. All ranks pass the same number of tokens, unless the
    device has a kernel for this operator. That pads them to `dp_num_tokens` itself.

    `fused_group` is empty, or names a group of all EP ranks. From `fused_min_tokens` on, a kernel
    may then send each token only to its experts, which changes the partial sums of the TP ranks.
    """
    physical_ids = map_experts(topk_ids, logical_to_physical, routing_positions, load)
    if world_size > 1:
        x, topk_weights, physical_ids = (
            all_gather(part, world_size, group).flatten(0, 1)
            for part in (x, topk_weights, physical_ids)
        )
    local_ids = map_experts(physical_ids, physical_to_local, None, None)
    stacks = gate_up, gate_up_bias, down, down_bias, num_experts, intermediate_size
    results = moe_experts(x, topk_weights, local_ids, *stacks, act_fn, limit, up_constant)
    if world_size == 1:
        return results
    return reduce_scatter(results.unflatten(0, (-1, world_size)), group)


@operator(like_first, mutates=["load"], composed=True)
def moe_all_to_all(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    gate_up: PackedWeight,
    gate_up_bias: Tensor | None,
    down: PackedWeight,
    down_bias: Tensor | None,
    num_experts: int,
    intermediate_size: int,
    act_fn: str,
    limit: float,
    up_constant: float,
    routing_positions: Tensor,
    logical_to_physical: Tensor,
    physical_to_local: Tensor,
    is_identity: bool,
    load: Tensor | None,
    dp_num_tokens: Tensor | None,
    max_num_tokens: int,
    world_size: int,
    group: str,
) -> Tensor:
    """Run `moe_experts` under EP: dispatch each rank's tokens to their experts, and combine.

    `map_experts` takes `topk_ids` to physical experts, with `logical_to_physical`, `load`, and the
    keys `routing_positions`, which are -1 for the padding at the step's end. `is_identity` says
    that this changes no id. All `world_size` ranks hold equally many physical experts, and
    `physical_to_local` [num_physical_experts, 1] gives the index of each in this rank's weights, or
    -1. All ranks pass the same number of tokens, or, if `max_num_tokens` is not 0, any number up to
    that. A device that `supports_uneven_tokens` also takes such a bound for one step, in
    `dp_num_tokens` [1] on the host.
    """
    topk_ids = map_experts(topk_ids, logical_to_physical, routing_positions, load)
    if max_num_tokens:
        num_tokens, padding = len(x), (0, 0, 0, max_num_tokens - len(x))
        x, topk_weights, topk_ids = (
            pad(x, padding),
            pad(topk_weights, padding),
            pad(topk_ids, padding, value=-1),
        )
    experts_per_rank = len(physical_to_local) // world_size
    all_weights, all_ids = (
        all_gather(routing, world_size, group) for routing in (topk_weights, topk_ids)
    )
    dispatched = dispatch(x, all_ids, experts_per_rank, group)
    local_ids = map_experts(all_ids.flatten(0, 1), physical_to_local, None, None)
    stacks = gate_up, gate_up_bias, down, down_bias, num_experts, intermediate_size
    results = moe_experts(
        dispatched.flatten(0, 1),
        all_weights.flatten(0, 1),
        local_ids,
        *stacks,
        act_fn,
        limit,
        up_constant,
    )
    combined = combine(results.view(dispatched.shape), all_ids, experts_per_rank, group)
    return combined[:num_tokens] if max_num_tokens else combined
