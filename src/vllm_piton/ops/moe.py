"""MoE operators: routing, expert id mapping for EP and EPLB, and the routed experts.

Which experts a token takes is data, so the whole MoE layer replays in a graph.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.ops.linear import reference_gemm
from vllm_piton.ops.operator import like_first, operator
from vllm_piton.ops.weight import PackedWeight

SCORINGS: Mapping[str, Callable[[Tensor], Tensor]] = MappingProxyType(
    {
        "softmax": lambda logits: logits.softmax(-1),
        "sigmoid": torch.sigmoid,
        "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
    }
)


def _route_shape(
    logits: Tensor, correction_bias: Tensor | None, top_k: int, *_: object
) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@operator(_route_shape)
def moe_route(
    logits: Tensor,
    correction_bias: Tensor | None,
    top_k: int,
    num_groups: int,
    topk_groups: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    fixed_ids: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """MoE routing: return topk_weights and topk_ids [num_tokens, top_k], best first.

    `logits` are the router's, [num_tokens, num_experts], and `scoring` is a key of SCORINGS.

    `correction_bias` counts for the choice, but not for the weights. Only experts in the best
    `topk_groups` of `num_groups` equal groups are chosen. A group ranks as its best expert, or with
    a correction bias as the sum of its best two. With `fixed_ids`, those experts are taken, and
    only their weights are computed.
    """
    scores = SCORINGS[scoring](logits.float())
    priorities = (scores if correction_bias is None else scores + correction_bias).unflatten(
        -1, (num_groups, -1)
    )
    best = (
        priorities.sort(descending=True).values[..., : 1 if correction_bias is None else 2].sum(-1)
    )
    left_out = best.argsort(descending=True, stable=True).argsort() >= topk_groups
    priorities = priorities.masked_fill(left_out[..., None], -torch.inf).flatten(-2)
    topk_ids = priorities.argsort(descending=True, stable=True)[:, :top_k]
    topk_ids = topk_ids if fixed_ids is None else fixed_ids.long()
    topk_weights = scores.gather(-1, topk_ids)
    if renormalize:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
    return topk_weights * scale, topk_ids.int()


@operator(like_first, mutates=["load"])
def map_experts(
    topk_ids: Tensor, table: Tensor, replica_keys: Tensor | None, load: Tensor | None
) -> Tensor:
    """Look up each routed expert id in `table` [num_experts, num_replicas], for EP and EPLB.

    `topk_ids` and the result are [num_tokens, top_k]. A token takes the replica key % num_replicas,
    with its key from `replica_keys` [num_tokens, 1], or 0 if that is None. A negative id or key
    gives -1. Every other id adds 1 to its entry of `load` [num_experts], if that is given.
    """
    replica_keys = topk_ids.new_zeros(1, 1) if replica_keys is None else replica_keys
    known, experts = (topk_ids >= 0) & (replica_keys >= 0), topk_ids.clamp(min=0).long()
    if load is not None:
        load.index_add_(0, experts.flatten(), known.flatten().to(load.dtype))
    return table[experts, replica_keys % table.shape[1]].where(known, -1)


@operator(like_first)
def moe_experts(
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
    shift: float,
) -> Tensor:
    """Return each token's sum of its experts' outputs, weighted by `topk_weights`.

    x and the result are [num_tokens, hidden_size]. `topk_weights` and `topk_ids` are [num_tokens,
    top_k].

    The expert -1 adds nothing. Both weights are stacks of `num_experts` matrices. `gate_up` has the
    gate projection's `intermediate_size` outputs and then the up projection's, each padded to a
    multiple of GATE_MULTIPLE. The input of `down` is act_fn(min(gate, limit)) * (clamp(up, -limit,
    limit) + shift). A limit of 0 is none.
    """
    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in range(num_experts):
        tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
        gate_and_up = reference_gemm(x[tokens], gate_up, gate_up_bias, expert).to(x.dtype).float()
        gate, up = (half[:, :intermediate_size] for half in gate_and_up.chunk(2, dim=-1))
        if limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        intermediate = (ACTIVATIONS[act_fn](gate) * (up + shift)).to(x.dtype)
        result = reference_gemm(intermediate, down, down_bias, expert)
        total.index_add_(0, tokens, result * topk_weights[tokens, choices, None])
    return total.to(x.dtype)
