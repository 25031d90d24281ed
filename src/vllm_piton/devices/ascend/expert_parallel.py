"""MoE layers across NPUs: by all-gather, or by MC2, the vendor's fused dispatch and combine."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton import ops
from vllm_piton.devices.ascend.chips import Chip, Mc2
from vllm_piton.devices.ascend.fused_mc2 import FusedMc2
from vllm_piton.devices.ascend.gemm import COUNTS, CUMULATIVE_COUNTS, SortedTokens
from vllm_piton.devices.ascend.hccl import communicator_of
from vllm_piton.devices.ascend.moe import ExpertWeights, count_load, map_experts, moe_experts
from vllm_piton.devices.ascend.per_step import PerStep
from vllm_piton.devices.ascend.weight_formats import AscendFormat

_DYNAMIC_QUANT_MODE = 2


class _Placement(NamedTuple):
    """The arguments of `ops.moe_all_to_all` and `ops.moe_all_gather` that locate the experts."""

    routing_positions: Tensor
    logical_to_physical: Tensor
    physical_to_local: Tensor
    is_identity: bool
    load: Tensor | None
    dp_num_tokens: Tensor | None

    @property
    def max_num_tokens(self) -> int:
        """The most tokens that a rank passes in this step, or 0 if all pass equally many."""
        return 0 if self.dp_num_tokens is None else int(self.dp_num_tokens)

    def physical_ids(self, topk_ids: Tensor, per_step: PerStep) -> Tensor:
        """Return each token's physical experts, and count the load. Padding gets real ones too."""
        if self.is_identity:
            return topk_ids
        if self.load is not None:
            counts = per_step(_counts, self.routing_positions, topk_ids.shape[1])
            count_load(self.load, topk_ids, counts)
        table = self.logical_to_physical
        if (num_replicas := table.shape[1]) > 1:
            replicas = per_step(_replicas, self.routing_positions, num_replicas)
            topk_ids = torch.add(replicas, topk_ids, alpha=num_replicas)
        return table.flatten().index_select(0, topk_ids.flatten()).view(topk_ids.shape)


def _is_real(positions: Tensor) -> Tensor:
    return positions[:, 0] >= 0


def _is_padding(positions: Tensor) -> Tensor:
    return positions < 0


def _counts(positions: Tensor, top_k: int) -> Tensor:
    return (positions >= 0).expand(-1, top_k).float().flatten()


def _replicas(positions: Tensor, num_replicas: int) -> Tensor:
    return positions.int().clamp(min=0) % num_replicas


def _split_arguments(rest: tuple[Any, ...]) -> tuple[ExpertWeights, _Placement, tuple[Any, ...]]:
    first, last = len(ExpertWeights._fields), len(ExpertWeights._fields) + len(_Placement._fields)
    return ExpertWeights(*rest[:first]), _Placement(*rest[first:last]), rest[last:]


def moe_all_gather(
    chip: Chip, per_step: PerStep, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *rest: Any
) -> Tensor:
    """Run `ops.moe_all_gather`. The gathered tokens are rank by rank, as HCCL delivers them."""
    experts, placement, (fused_group, fused_min_tokens, dp_size, group) = _split_arguments(rest)
    physical_ids = placement.physical_ids(topk_ids, per_step).masked_fill(
        per_step(_is_padding, placement.routing_positions), -1
    )
    num_tokens, hidden_size = x.shape
    max_num_tokens = placement.max_num_tokens or num_tokens
    if fused_group and max_num_tokens >= fused_min_tokens:
        layer = FusedMc2(chip, experts, fused_group, dp_size, group)
        if (out := layer(x, topk_weights, physical_ids, max_num_tokens)) is not None:
            return out
    num_padding = max(0, placement.max_num_tokens - num_tokens)

    def gathered(part: Tensor, padding: int) -> Tensor:
        if num_padding:
            part = functional.pad(part, (0, 0, 0, num_padding), value=padding)
        return ops.all_gather(part.reshape(1, -1), dp_size, group).view(-1, part.shape[1])

    if dp_size > 1:
        x, topk_weights, physical_ids = map(gathered, (x, topk_weights, physical_ids), (0, 0, -1))
    local_ids = map_experts(physical_ids, placement.physical_to_local, None, None)
    results = moe_experts(chip, x, topk_weights, local_ids, *experts)
    if dp_size == 1:
        return results
    del x
    return ops.reduce_scatter(results.view(1, dp_size, -1), group).view(-1, hidden_size)[
        :num_tokens
    ]


def moe_all_to_all(
    chip: Chip,
    mc2: Mc2 | None,
    per_step: PerStep,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *rest: Any,
) -> Tensor:
    """Run `ops.moe_all_to_all` with MC2's dispatch and combine around this rank's experts."""
    assert mc2, "without MC2, `all_to_all_token_range` is empty"
    experts, placement, (max_num_tokens, ep_size, group_name) = _split_arguments(rest)
    max_num_tokens = max_num_tokens or placement.max_num_tokens
    group, topk_weights = ops.process_group(group_name), topk_weights.contiguous()
    topk_ids = placement.physical_ids(topk_ids, per_step).contiguous()
    common = {
        "group_ep": communicator_of(group),
        "ep_world_size": ep_size,
        "ep_rank_id": group.rank(),
        "moe_expert_num": len(placement.physical_to_local),
        "global_bs": max_num_tokens * ep_size,
        "comm_alg": mc2.algorithm,
    }
    if mc2.needs_tp_group:
        common |= {"group_tp": common["group_ep"], "tp_world_size": 1, "tp_rank_id": 0}
    # vllm-ascend passes the mask only if all ranks have equally many tokens.
    is_masked = mc2.takes_active_mask and not max_num_tokens
    if is_masked:
        common["x_active_mask"] = per_step(_is_real, placement.routing_positions)
    group_list_type = COUNTS if experts.gate_up.format == AscendFormat.W4A8 else CUMULATIVE_COUNTS
    dispatched = torch_npu.npu_moe_distribute_dispatch_v2(
        x.contiguous(),
        topk_ids,
        expert_scales=topk_weights if mc2.sends_topk_weights else None,
        quant_mode=_DYNAMIC_QUANT_MODE * experts.quantizes_per_token,
        expert_token_nums_type=group_list_type,
        **common,
    )
    sorted_x, scales, origins, group_list, counts, tp_counts, sent_weights = dispatched
    group_list = group_list[: experts.num_experts]

    @cache
    def expert_ids() -> Tensor:
        # Counts the groups that end before each row. `searchsorted` would run on the AICPU.
        ends = group_list.float().cumsum(0) if group_list_type == COUNTS else group_list.float()
        rows = torch.arange(len(sorted_x), dtype=torch.float32, device=x.device)
        return (rows[:, None] >= ends[:-1]).sum(1, dtype=torch.int32)

    token_scales = scales if experts.quantizes_per_token else None
    tokens = SortedTokens(sorted_x, group_list, group_list_type, expert_ids, x.dtype, token_scales)
    return torch_npu.npu_moe_distribute_combine_v2(
        experts.forward(chip, tokens),
        topk_ids,
        origins,
        counts,
        topk_weights,
        tp_send_counts=tp_counts if mc2.needs_tp_group else None,
        expand_scales=sent_weights if mc2.sends_topk_weights else None,
        **common,
    )
