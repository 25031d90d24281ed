"""Emulated MoE operators: top-k gating, sorting tokens by expert, and unpermuting them."""

import numpy as np
import torch

from tests.support.ascend.operators.gemm import dynamic_quant
from tests.support.ascend.operators.vendor import FLOATS, HALVES, nothing, vendor
from tests.support.ascend.state import npu_state, require


@vendor("npu_moe_gating_top_k")
def gating_top_k(
    x, k, bias, k_group, group_count, group_select_mode, norm_type, routed_scaling_factor, eps
):
    size = x.shape[1] // group_count
    require(x.dtype in FLOATS and (bias is None or bias.dtype == x.dtype), "one type")
    require(size * group_count == x.shape[1] and size > 2, "groups of more than two")
    require(-(-size // 32) * 32 * group_count <= 2048, "at most 2,048 experts, with padding")
    require(1 <= k_group <= group_count and 1 <= k <= size * k_group, "k within the groups")
    topk_weights, topk_ids = [], []
    for powers in np.exp(x.double().numpy()):
        scores = powers / (1 + powers if norm_type else powers.sum())
        biased = scores + (0 if bias is None else bias.double().numpy())
        groups = np.sort(biased.reshape(group_count, size))[:, -1 - group_select_mode :].sum(1)
        open_groups = np.argsort(-groups, kind="stable")[:k_group]
        ranked = np.argsort(-biased, kind="stable")
        topk_ids.append(ranked[np.isin(ranked // size, open_groups)][:k])
        selected = scores[topk_ids[-1]]
        topk_weights.append(
            routed_scaling_factor * (selected / (selected.sum() + eps) if norm_type else selected)
        )
    return (
        torch.tensor(np.array(topk_weights)).to(x.dtype),
        torch.tensor(np.array(topk_ids)).int(),
        nothing(),
    )


@vendor("npu_moe_init_routing_v2", on_310p=True, dense=["x", "expert_idx"])
def init_routing(
    x,
    expert_idx,
    active_num,
    expert_num,
    expert_tokens_num_type,
    expert_tokens_num_flag,
    active_expert_range,
    quant_mode,
):
    flat = expert_idx.flatten()
    require(x.dtype in FLOATS and expert_idx.dtype == torch.int32, "the types of routing")
    require(0 <= flat.min() <= flat.max() < expert_num, "each expert exists")
    first, active = active_expert_range
    whole = active_num == len(flat) and first == 0 and active <= expert_num
    require(whole and expert_tokens_num_flag, "only the routing of every row is emulated")
    require(active == expert_num or not npu_state.is_310p, "a 310P routes to every expert")
    # Cumulative counts are documented too. A 310P returns those whatever is requested.
    require(
        expert_tokens_num_type == 1 or npu_state.is_310p, "routing gives a count for each expert"
    )
    order = flat.argsort(stable=True)
    counts = flat.bincount(minlength=expert_num)[:active]
    rows = x[order // expert_idx.shape[1]]
    rows[counts.sum() :] = torch.nan
    require(quant_mode == -1 or (quant_mode == 1 and not npu_state.is_310p), "the quantization")
    rows, scales = dynamic_quant(rows) if quant_mode == 1 else (rows, nothing())
    groups = counts.cumsum(0) if npu_state.is_310p else counts
    return rows, order.argsort().int().where(flat < active, -1), groups, scales


@vendor("npu_moe_token_unpermute")
def token_unpermute(permuted_tokens, sorted_indices, probs):
    require(permuted_tokens.dtype == probs.dtype and probs.dtype in HALVES, "one 16-bit type")
    require(sorted_indices.dtype == torch.int32, "int32 indices")
    require(sorted_indices.min() >= 0 and len(sorted_indices) == probs.numel(), "a row for each")
    rows = permuted_tokens[sorted_indices].float().view(*probs.shape, -1)
    return torch.einsum("tk,tkh->th", probs.float(), rows).to(probs.dtype)
