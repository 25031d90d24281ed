"""Routing, and the experts: rows are sorted by expert, multiplied in groups, and summed back."""

from functools import cache

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.multiply import grouped
from vllm_piton.devices.ascend.rowwise import activation, gated_activation
from vllm_piton.devices.ascend.weights import Weight


def _has_fused_gating(chip: Chip, count: int, groups: int) -> bool:
    size = count // groups
    return chip.has("npu_moe_gating_top_k") and size > 2 and (size + -size % 32) * groups <= 2048


def _best(ranks: Tensor, top_k: int, groups: int, top_groups: int, per_group: int) -> Tensor:
    if groups > top_groups:
        ranks = ranks.unflatten(1, (groups, -1))
        strength = ranks.topk(min(per_group, ranks.shape[-1])).values.sum(-1)
        shut = torch.full_like(strength, -torch.inf).scatter(
            1, strength.topk(top_groups).indices, 0
        )
        ranks = (ranks + shut[..., None]).flatten(1)
    return ranks.topk(top_k).indices


def route(
    chip: Chip,
    logits: Tensor,
    correction: Tensor | None,
    top_k: int,
    groups: int,
    top_groups: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    logits, bias = logits.float(), None if correction is None else correction.float()
    chosen = None
    if _has_fused_gating(chip, logits.shape[1], groups):
        shares, chosen, _ = torch_npu.npu_moe_gating_top_k(
            logits,
            top_k,
            bias=bias,
            k_group=top_groups,
            group_count=groups,
            group_select_mode=int(bias is not None),
            norm_type=int(sigmoid),
            routed_scaling_factor=scale,
        )
        # It renormalises sigmoids, and nothing else.
        if sigmoid == renormalize:
            return shares, chosen
    scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
    if chosen is None:
        ranks, per_group = (scores, 1) if bias is None else (scores + bias, 2)
        chosen = _best(ranks, top_k, groups, top_groups, per_group)
    shares = scores.gather(1, chosen.long())
    if renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return shares * scale, chosen.int()


def _gated(chip: Chip, both: Tensor, kind: str, limit: float, shift: float) -> Tensor:
    if not limit and not shift:
        return gated_activation(chip, both, kind)
    gate, up = both.chunk(2, dim=-1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return activation(gate, kind) * (up + shift)


def _summed(chip: Chip, results: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    if chip.has("npu_moe_token_unpermute"):
        return torch_npu.npu_moe_token_unpermute(results, places, shares.to(results.dtype))
    by_row = results.index_select(0, places).view(*shares.shape, -1)
    return (by_row * shares[..., None]).sum(1).to(results.dtype)


def experts(
    chip: Chip,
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
    # The groups must cover every row, so the expert -1 is expert 0 with no share.
    shares, chosen = shares * (chosen >= 0), chosen.clamp(min=0)
    rows, places, ends, _ = torch_npu.npu_moe_init_routing_v2(
        x.contiguous(),
        chosen,
        active_num=chosen.numel(),
        expert_num=count,
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
    )

    @cache
    def owners() -> Tensor:
        # As floats, which the vector cores sort. Integers would go to the chip's slow CPU.
        return chosen.flatten().float().sort().values.int()

    def projected(rows: Tensor, weight: list[Tensor], bias: Tensor | None) -> Tensor:
        product = grouped(rows, Weight.from_tensors(weight), ends.long(), owners)
        return product if bias is None else (product + bias.index_select(0, owners())).to(x.dtype)

    hidden = _gated(chip, projected(rows, gate_up, gate_up_bias), kind, limit, shift)
    return _summed(chip, projected(hidden[:, :inner], down, down_bias), places, shares)
