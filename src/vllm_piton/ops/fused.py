"""Computation joined with the collectives around it, which a device may do in one kernel."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_piton.ops.collectives import all_gather, all_reduce, combine, dispatch
from vllm_piton.ops.linear import linear
from vllm_piton.ops.moe import map_experts, moe_experts
from vllm_piton.ops.operator import like_first, operator


@operator(lambda *args: linear.shape(*args[:-1]), composed=True)
def linear_all_reduce(
    x: Tensor,
    weight: list[Tensor],
    bias: Tensor | None,
    out_features: int,
    dtype: torch.dtype,
    group: str,
) -> Tensor:
    return all_reduce(linear(x, weight, bias, out_features, dtype), group)


@operator(like_first, composed=True)
def moe_all_to_all(
    x: Tensor,
    shares: Tensor,
    chosen: Tensor,
    gate_up: list[Tensor],
    gate_up_bias: Tensor | None,
    down: list[Tensor],
    down_bias: Tensor | None,
    count: int,
    inner: int,
    kind: str,
    limit: float,
    shift: float,
    most_rows: int,
    slots: Tensor,
    size: int,
    group: str,
) -> Tensor:
    """`experts` over the stacks of `size` ranks, each of which brings rows of its own.

    `chosen` numbers the places of all ranks, which have equally many. `slots` [places, 1] gives the
    index of each in this rank's stacks, or -1. The ranks bring equally many rows, or, if
    `most_rows` is not 0, any number up to it.
    """
    if most_rows:
        brought, padding = len(x), (0, 0, 0, most_rows - len(x))
        x, shares, chosen = pad(x, padding), pad(shares, padding), pad(chosen, padding, value=-1)
    per_rank = len(slots) // size
    all_shares, all_chosen = (all_gather(each, size, group) for each in (shares, chosen))
    rows = dispatch(x, all_chosen, per_rank, group)
    own = map_experts(all_chosen.flatten(0, 1), slots, None, None)
    stacks = gate_up, gate_up_bias, down, down_bias, count, inner
    results = moe_experts(
        rows.flatten(0, 1), all_shares.flatten(0, 1), own, *stacks, kind, limit, shift
    )
    combined = combine(results.view(rows.shape), all_chosen, per_rank, group)
    return combined[:brought] if most_rows else combined
