"""Routing, and the experts: rows are sorted by expert, multiplied in groups, and summed back."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.ascend.chips import NZ, Chip
from vllm_piton.devices.ascend.elementwise import activation, gated_activation
from vllm_piton.devices.ascend.gemm import COUNTS, CUMULATIVE_COUNTS, SortedTokens, grouped_gemm
from vllm_piton.devices.ascend.weights import AscendFormat, AscendWeight

_WIDEST_FUSED_GATE = 10240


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
    scoring: str,
    renormalize: bool,
    scale: float,
    given: Tensor | None,
) -> tuple[Tensor, Tensor]:
    logits, bias = logits.float(), None if correction is None else correction.float()
    chosen, sigmoid = given, scoring == "sigmoid"
    if (
        chosen is None
        and scoring != "sqrtsoftplus"
        and _has_fused_gating(chip, logits.shape[1], groups)
    ):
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
    scores = ops.SCORINGS[scoring](logits)
    if chosen is None:
        ranks, per_group = (scores, 1) if bias is None else (scores + bias, 2)
        chosen = _best(ranks, top_k, groups, top_groups, per_group)
    shares = scores.gather(1, chosen.long())
    if renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return shares * scale, chosen.to(torch.int32, copy=True)


def _gated(chip: Chip, both: Tensor, kind: str, limit: float, shift: float) -> Tensor:
    if not limit and not shift:
        return gated_activation(chip, both, kind)
    gate, up = both.chunk(2, dim=-1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return activation(gate, kind) * (up + shift)


def assign(chosen: Tensor, table: Tensor, keys: Tensor | None, load: Tensor | None) -> Tensor:
    unknown = chosen < 0 if keys is None else (chosen < 0) | (keys < 0)
    experts = chosen.clamp(min=0)
    if load is not None:
        load.index_add_(0, experts.flatten(), (~unknown).flatten().to(load.dtype))
    if keys is not None and table.shape[1] > 1:
        experts = experts * table.shape[1] + keys.int() % table.shape[1]
    else:
        table = table[:, 0]
    return (
        table.flatten()
        .index_select(0, experts.flatten())
        .view(chosen.shape)
        .masked_fill(unknown, -1)
    )


class ExpertWeights(NamedTuple):
    """The arguments of `ops.experts` that say what its experts are."""

    gate_up: AscendWeight
    gate_up_bias: Tensor | None
    down: AscendWeight
    down_bias: Tensor | None
    experts: int
    inner: int
    kind: str
    limit: float
    shift: float

    @property
    def rounds_by_row(self) -> bool:
        return self.gate_up.format == self.down.format == AscendFormat.W8A8_DYNAMIC

    def results(self, chip: Chip, given: SortedTokens) -> Tensor:
        """Of each row's one expert."""
        if given.scales is not None and self._has_fused_gate(chip):
            hidden, scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
                given.rows,
                [self.gate_up.data],
                [self.gate_up.swiglu_scales],
                given.scales,
                given.groups,
                group_list_type=given.groups_type,
            )
        else:
            both = _projected(given, self.gate_up, self.gate_up_bias)
            hidden, scales = _gated(chip, both, self.kind, self.limit, self.shift), None
        inner = given._replace(rows=hidden[:, : self.inner], scales=scales)
        return _projected(inner, self.down, self.down_bias)

    def _has_fused_gate(self, chip: Chip) -> bool:
        return (
            chip.has("npu_grouped_matmul_swiglu_quant_v2")
            and (self.kind, self.limit, self.shift, self.gate_up_bias) == ("silu", 0, 0, None)
            and self.gate_up.data.shape[-1] <= _WIDEST_FUSED_GATE
            and torch_npu.get_npu_format(self.gate_up.data) == NZ
        )


def _projected(given: SortedTokens, weight: AscendWeight, bias: Tensor | None) -> Tensor:
    product = grouped_gemm(given, weight)
    if bias is None:
        return product
    return (product + bias.index_select(0, given.owners())).to(given.dtype)


def _summed(chip: Chip, results: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    if chip.has("npu_moe_token_unpermute"):
        return torch_npu.npu_moe_token_unpermute(results, places, shares.to(results.dtype))
    by_row = results.index_select(0, places).view(*shares.shape, -1)
    return (by_row * shares[..., None]).sum(1).to(results.dtype)


def experts(chip: Chip, x: Tensor, shares: Tensor, chosen: Tensor, *rest: Any) -> Tensor:
    stacks, absent = ExpertWeights(*rest), chosen < 0
    # The expert -1 is one beyond the groups. Where they must cover every row, it is their last.
    count = stacks.experts + chip.partial_groups
    shares, chosen = shares.masked_fill(absent, 0), chosen.masked_fill(absent, count - 1)
    # The page lists cumulative counts for every chip, but most chips' kernels refuse them.
    groups_type = CUMULATIVE_COUNTS if chip.routes_cumulatively else COUNTS
    rows, places, groups, _ = torch_npu.npu_moe_init_routing_v2(
        x.contiguous(),
        chosen,
        active_num=chosen.numel(),
        expert_num=count,
        expert_tokens_num_type=groups_type,
        expert_tokens_num_flag=True,
        active_expert_range=[0, stacks.experts],
    )

    @cache
    def owners() -> Tensor:
        # As floats, which the vector cores sort. Integers would go to the chip's slow CPU.
        return chosen.flatten().float().sort().values.clamp(max=stacks.experts - 1).int()

    results = stacks.results(chip, SortedTokens(rows, groups.long(), groups_type, owners, x.dtype))
    if chip.partial_groups:
        # The rows beyond the groups hold anything, and no share of 0 undoes a NaN.
        results[-1].masked_fill_(absent.any(), 0)
        places = places.masked_fill(absent.flatten(), len(results) - 1)
    return _summed(chip, results, places, shares)
