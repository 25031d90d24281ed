"""A mixture of experts. Which experts a row takes is data, so the whole layer replays."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.ops.linear import reference_gemm
from vllm_piton.ops.operator import like_first, operator

SCORINGS: Mapping[str, Callable[[Tensor], Tensor]] = MappingProxyType(
    {
        "softmax": lambda logits: logits.softmax(-1),
        "sigmoid": torch.sigmoid,
        "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
    }
)


def _route_shape(
    logits: Tensor, correction: Tensor | None, top_k: int, *_: object
) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@operator(_route_shape)
def moe_route(
    logits: Tensor,
    correction: Tensor | None,
    top_k: int,
    groups: int,
    top_groups: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    given: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each row's shares and experts [rows, top_k], best first.

    The correction counts for the choice, but not for the shares. Only experts in the best
    `top_groups` of `groups` equal groups are chosen. A group ranks as its best expert, or with a
    correction as the sum of its best two. Experts that are `given` only get their shares.
    """
    scores = SCORINGS[scoring](logits.float())
    ranks = (scores if correction is None else scores + correction).unflatten(-1, (groups, -1))
    best = ranks.sort(descending=True).values[..., : 1 if correction is None else 2].sum(-1)
    left_out = best.argsort(descending=True, stable=True).argsort() >= top_groups
    ranks = ranks.masked_fill(left_out[..., None], -torch.inf).flatten(-2)
    chosen = ranks.argsort(descending=True, stable=True)[:, :top_k]
    chosen = chosen if given is None else given.long()
    shares = scores.gather(-1, chosen)
    if renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return shares * scale, chosen.int()


@operator(like_first, mutates=["load"])
def map_experts(chosen: Tensor, table: Tensor, keys: Tensor | None, load: Tensor | None) -> Tensor:
    """table[chosen, key % columns], with each row's key from `keys` [rows, 1], or else 0.

    It is -1 where the expert or the key is. `load` [experts] counts the others.
    """
    keys = chosen.new_zeros(1, 1) if keys is None else keys
    known, experts = (chosen >= 0) & (keys >= 0), chosen.clamp(min=0).long()
    if load is not None:
        load.index_add_(0, experts.flatten(), known.flatten().to(load.dtype))
    return table[experts, keys % table.shape[1]].where(known, -1)


@operator(like_first)
def moe_experts(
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
) -> Tensor:
    """Sums each row's chosen experts by their shares. The expert -1 adds nothing.

    Both weights are stacks of `count` matrices. `gate_up` has the gate's `inner` columns and then
    those that it scales, each half padded to a multiple of GATE_MULTIPLE. Between the two stands
    activation(min(gate, limit)) * (clamp(up, -limit, limit) + shift), with no limit if that is 0.
    """
    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in range(count):
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        both = reference_gemm(x[rows], gate_up, gate_up_bias, expert).to(x.dtype).float()
        gate, up = (half[:, :inner] for half in both.chunk(2, dim=-1))
        if limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        hidden = (ACTIVATIONS[kind](gate) * (up + shift)).to(x.dtype)
        result = reference_gemm(hidden, down, down_bias, expert)
        total.index_add_(0, rows, result * shares[rows, places, None])
    return total.to(x.dtype)
