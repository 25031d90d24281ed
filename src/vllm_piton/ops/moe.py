"""MoE operators: routing, expert id mapping for EP and EPLB, and the routed experts.

Which experts a token takes is data, so the whole MoE layer replays in a graph.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.ops.linear import apply_lora, reference_gemm
from vllm_piton.ops.operator import like_first, operator
from vllm_piton.ops.weight import PackedWeight

SCORINGS: Mapping[str, Callable[[Tensor], Tensor]] = MappingProxyType(
    {
        "softmax": lambda logits: logits.softmax(-1),
        "sigmoid": torch.sigmoid,
        "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
    }
)
# The suffix of an `act_fn` for experts without a gate projection.
UNGATED = "_no_mul"
# One GEMM of an expert. It takes the inputs, the expert, and the indices of those inputs' tokens.
_Projection = Callable[[Tensor, int, Tensor], Tensor]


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


def expert_activation(
    projected: Tensor,
    act_fn: str,
    limit: float,
    up_constant: float,
    activate: Callable[[Tensor, str], Tensor] = lambda x, act_fn: ACTIVATIONS[act_fn](x),
) -> Tensor:
    """Return the input of an expert's down projection, from its joined gate and up projection.

    A `limit` of 0 is none. `activate` applies a function of ACTIVATIONS, by name.
    - A key of ACTIVATIONS: act_fn(min(gate, limit)) * (clamp(up, -limit, limit) + up_constant).
    - "swiglustep" is SiLU, with the minimum taken after it.
    - "situ" is soft_cap(gate, limit) * sigmoid(gate) * soft_cap(up, up_constant).
    - With the suffix UNGATED, there is only an up projection, and act_fn is applied to it.
    """
    if act_fn.endswith(UNGATED):
        return activate(projected, act_fn.removesuffix(UNGATED))
    gate, up = projected.chunk(2, dim=-1)
    if act_fn == "situ":
        up = up_constant * (up / up_constant).tanh() if up_constant else up
        return limit * (gate / limit).tanh() * gate.sigmoid() * up
    up = (up.clamp(-limit, limit) if limit else up) + up_constant
    if act_fn == "swiglustep":
        return activate(gate, "silu").clamp(max=limit) * up
    return activate(gate.clamp(max=limit) if limit else gate, act_fn) * up


def _sum_of_experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    projections: tuple[_Projection, _Projection],
    num_experts: int,
    intermediate_size: int,
    *activation: Any,
) -> Tensor:
    gate_up, down = projections
    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in range(num_experts):
        tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
        projected = gate_up(x[tokens], expert, tokens).to(x.dtype).float()
        intermediate = expert_activation(projected, *activation)[:, :intermediate_size].to(x.dtype)
        result = down(intermediate, expert, tokens)
        total.index_add_(0, tokens, result * topk_weights[tokens, choices, None])
    return total.to(x.dtype)


def _project(
    weight: PackedWeight, bias: Tensor | None, x: Tensor, expert: int, tokens: Tensor
) -> Tensor:
    return reference_gemm(x, weight, bias, expert)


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
    up_constant: float,
) -> Tensor:
    """Return each token's sum of its experts' outputs, weighted by `topk_weights`.

    x and the result are [num_tokens, hidden_size]. `topk_weights` and `topk_ids` are [num_tokens,
    top_k].

    The expert -1 adds nothing. Both weights are stacks of `num_experts` matrices. `gate_up` has any
    gate projection's `intermediate_size` outputs and then the up projection's, each padded to a
    multiple of GATE_MULTIPLE. The last three arguments are those of `expert_activation`.
    """
    projections = partial(_project, gate_up, gate_up_bias), partial(_project, down, down_bias)
    rest = num_experts, intermediate_size, act_fn, limit, up_constant
    return _sum_of_experts(x, topk_weights, topk_ids, projections, *rest)


@operator(like_first)
def moe_experts_with_lora(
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
    gate_up_a: Tensor,
    gate_up_b: Tensor,
    down_a: Tensor,
    down_b: Tensor,
    lora_ranks: Tensor,
    lora_indices: Tensor,
) -> Tensor:
    """Run `moe_experts` with the LoRA adapter that `lora_indices` [num_tokens] gives each token.

    The LoRA tensors are as in `apply_lora`, with the matrices of adapter a for expert e at index
    a * num_experts + e. The gate and the up projection are one slice each.
    """

    def with_lora(base: _Projection, lora_a: Tensor, lora_b: Tensor) -> _Projection:
        n, num_slices = lora_b.shape[2], lora_a.shape[1] // lora_b.shape[1]
        bounds = torch.arange(num_slices + 1) * n // num_slices

        def project(x: Tensor, expert: int, tokens: Tensor) -> Tensor:
            a, b, ranks = (stack[expert::num_experts] for stack in (lora_a, lora_b, lora_ranks))
            product = base(x, expert, tokens)
            return apply_lora.reference(product, x, a, b, ranks, bounds, lora_indices[tokens])

        return project

    projections = (
        with_lora(partial(_project, gate_up, gate_up_bias), gate_up_a, gate_up_b),
        with_lora(partial(_project, down, down_bias), down_a, down_b),
    )
    rest = num_experts, intermediate_size, act_fn, limit, up_constant
    return _sum_of_experts(x, topk_weights, topk_ids, projections, *rest)
