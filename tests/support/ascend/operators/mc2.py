"""Emulated MC2 operators: the fused GEMM and all-reduce, and MoE dispatch and combine."""

import os

import torch

from tests.support.ascend import hccl
from tests.support.ascend.operators.gemm import dynamic_quant
from tests.support.ascend.operators.vendor import HALVES, vendor
from tests.support.ascend.state import npu_state, require
from tests.support.ascend.streams import device


@vendor("npu_mm_all_reduce_base", dense=["x1"], tiled=["x2"])
def mm_all_reduce(x1, x2, hcom, bias):
    group = hccl.groups[hcom]
    group.use("hccl")
    require(npu_state.is_a2 and group.size() in (1, 2, 4, 8), "an A2, with up to eight NPUs")
    require(x1.dtype == x2.dtype in HALVES and (bias is None or bias.dtype == x1.dtype), "one type")
    product = x1.double() @ x2.double() + (0 if bias is None else bias)
    return sum(group.gathered(product)).to(x1.dtype)


def _aligned(size, multiple):
    return size + -size % multiple


def _require_limits(max_tokens, hidden_size, top_k, ranks, experts, algorithm):
    local, by_hierarchy = experts // ranks, algorithm == "hierarchy"
    require(experts % ranks == 0 and 0 < top_k <= min(16, experts), "even experts, and top-k")
    token = 2 * hidden_size + 16 * _aligned(top_k, 8)
    if npu_state.is_a2 and by_hierarchy:
        legal = (
            ranks in (16, 32, 64)
            and hidden_size <= 10240
            and hidden_size % 32 == 0
            and max_tokens <= 512
        )
        needed = (experts + ranks // 4) * _aligned(max_tokens * token, 512) + (8 << 20)
    elif npu_state.is_a2:
        legal = (
            algorithm == "fullmesh"
            and hidden_size <= 7168
            and hidden_size % 32 == 0
            and max_tokens <= 256
        )
        needed = 2 * (max_tokens * ranks * min(local, top_k) * hidden_size * 2 + (2 << 20))
    elif by_hierarchy:
        legal = (
            ranks % 16 == 0 and experts <= 512 and 1024 <= hidden_size <= 8192 and max_tokens <= 256
        )
        needed = experts * max_tokens * token + (404 << 20)
    else:
        legal = algorithm == "" and ranks >= 2 and 1024 <= hidden_size <= 8192 and max_tokens <= 512
        sent, returned = (
            _aligned(_aligned(2 * hidden_size, 32) + 64, 512),
            _aligned(2 * hidden_size, 512),
        )
        needed = 2 * max_tokens * (experts * sent + (top_k + 1) * returned)
    require(legal and experts <= 1024, f"MC2 has no {algorithm!r} of these sizes on this chip")
    require(needed <= int(os.environ.get("HCCL_BUFFSIZE", 200)) << 20, "HCCL_BUFFSIZE is too small")


def _group(name, size, rank):
    group = hccl.groups[name]
    group.use("mc2")
    require((group.size(), group.rank(), group.megabytes) == (size, rank, None), "MC2's group")
    return group


def _require_tp_group(group_ep, *tp):
    """Require a TP group: it is documented as reserved, but the A3's combine fails without it."""
    expected = ("", 0, 0) if npu_state.is_a2 else (group_ep, 1, 0)
    require(tp == expected, "a TP group of one rank, except on an A2")


def _takes_topk_weights(algorithm):
    return npu_state.is_a2 or npu_state.is_a5 or algorithm == "hierarchy"


def _num_active(mask, num_tokens, global_bs, algorithm):
    if mask is None:
        return num_tokens
    require(algorithm != "hierarchy" and not global_bs, "vllm-ascend masks only equal token counts")
    require((mask.dtype, mask.shape) == (torch.bool, (num_tokens,)), "a flag for each token")
    require(mask[: mask.sum()].all(), "the active tokens come first")
    return int(mask.sum())


def _max_tokens(group, num_tokens, global_bs, algorithm):
    max_tokens = global_bs // group.size() or num_tokens
    require(
        global_bs % group.size() == 0 and num_tokens <= max_tokens,
        "global_bs is max tokens times ranks",
    )
    require(not global_bs or algorithm != "hierarchy", "a hierarchy takes equal token counts")
    gathered = group.gathered(torch.tensor([max_tokens, global_bs]))
    require(all(other.equal(gathered[0]) for other in gathered), "equal tokens, or one global_bs")
    return max_tokens


def _padded(values, length, filler):
    return torch.cat((values, values.new_full((length - len(values), *values.shape[1:]), filler)))


@vendor("npu_moe_distribute_dispatch_v2")
def dispatch(
    x,
    expert_ids,
    group_ep,
    ep_world_size,
    ep_rank_id,
    moe_expert_num,
    expert_scales,
    group_tp,
    tp_world_size,
    tp_rank_id,
    quant_mode,
    expert_token_nums_type,
    global_bs,
    comm_alg,
    x_active_mask,
):
    group, top_k = _group(group_ep, ep_world_size, ep_rank_id), expert_ids.shape[1]
    max_tokens = _max_tokens(group, len(x), global_bs, comm_alg)
    expert_ids = expert_ids[: _num_active(x_active_mask, len(x), global_bs, comm_alg)]
    _require_limits(max_tokens, x.shape[1], top_k, ep_world_size, moe_expert_num, comm_alg)
    require(x.dtype in HALVES and expert_ids.dtype == torch.int32, "the types of dispatch")
    require(((expert_ids >= 0) & (expert_ids < moe_expert_num)).all(), "each expert exists")
    require(
        all(len(set(local_ids)) == top_k for local_ids in expert_ids.tolist()),
        "a token's experts differ",
    )
    _require_tp_group(group_ep, group_tp, tp_world_size, tp_rank_id)
    has_topk_weights = _takes_topk_weights(comm_alg)
    require(
        (expert_scales is not None) == has_topk_weights and quant_mode in (0, 2),
        "scales, quant_mode",
    )
    npu_state.calls[f"mc2 {comm_alg}"] += 1

    local = moe_expert_num // ep_world_size
    capacity = max_tokens * ep_world_size * min(local, top_k)
    local_ids = (
        torch.cat(group.gathered(_padded(expert_ids, max_tokens, -1))).flatten()
        - ep_rank_id * local
    )
    here = ((local_ids >= 0) & (local_ids < local)).nonzero()[:, 0]
    origins = here[local_ids[here].argsort(stable=True)]
    gathered = torch.cat(group.gathered(_padded(x, max_tokens, torch.nan)))
    arrived = _padded(gathered[origins // top_k], capacity, torch.nan)
    arrived, scales = dynamic_quant(arrived) if quant_mode else (arrived, torch.empty(capacity))
    leaving = (expert_ids // local != ep_rank_id).sum().item()
    npu_state.sent += leaving * (arrived[0].nbytes + 4 * bool(quant_mode))
    counts = local_ids[here].bincount(minlength=local)
    spare = (
        max_tokens
        * ep_world_size
        * 2
        * top_k
        * (ep_world_size // 8)
        * has_topk_weights
        * (not npu_state.is_a5)
    )
    return (
        arrived,
        scales,
        _padded(origins.int(), capacity * 128, -1),
        counts if expert_token_nums_type else counts.cumsum(0),
        torch.zeros(moe_expert_num + spare, dtype=torch.int32),
        torch.zeros(tp_world_size, dtype=torch.int32),
        torch.empty(capacity * has_topk_weights),
    )


@vendor("npu_moe_distribute_combine_v2")
def combine(
    expand_x,
    expert_ids,
    assist_info_for_combine,
    ep_send_counts,
    expert_scales,
    group_ep,
    ep_world_size,
    ep_rank_id,
    moe_expert_num,
    tp_send_counts,
    expand_scales,
    group_tp,
    tp_world_size,
    tp_rank_id,
    global_bs,
    comm_alg,
    x_active_mask,
):
    group, top_k = _group(group_ep, ep_world_size, ep_rank_id), expert_ids.shape[1]
    max_tokens = _max_tokens(group, len(expert_ids), global_bs, comm_alg)
    _require_limits(max_tokens, expand_x.shape[1], top_k, ep_world_size, moe_expert_num, comm_alg)
    require(expand_x.dtype in HALVES and expert_scales.dtype == torch.float32, "the types")
    require(len(ep_send_counts) >= moe_expert_num, "the counts of dispatch")
    require((expand_scales is not None) == _takes_topk_weights(comm_alg), "expand_scales")
    _require_tp_group(group_ep, group_tp, tp_world_size, tp_rank_id)
    tp_counts = None if tp_send_counts is None else (tp_send_counts.dtype, *tp_send_counts.shape)
    require(npu_state.is_a2 or tp_counts == (torch.int32, 1), "a count for the TP group's one rank")
    origins = assist_info_for_combine[assist_info_for_combine >= 0]
    npu_state.sent += (origins // (max_tokens * top_k) != ep_rank_id).sum().item() * expand_x[
        0
    ].nbytes
    results = torch.zeros(ep_world_size * max_tokens * top_k, expand_x.shape[1])
    results[origins] = expand_x[: len(origins)].float()
    local_results = sum(group.gathered(results)).view(ep_world_size, max_tokens, top_k, -1)[
        ep_rank_id
    ]
    out = torch.einsum("tk,tkh->th", expert_scales, local_results[: len(expert_ids)])
    # What a token outside the mask gets is not documented.
    out[_num_active(x_active_mask, len(out), global_bs, comm_alg) :] = torch.nan
    return out.to(expand_x.dtype)


def _fused_group(hcom, ep_world_size, weight, sent, received, hidden_size):
    """Check what both fused operators require. Return the group, and counts[from, to, expert]."""
    group, local = hccl.groups[hcom], len(weight)
    group.use("fused mc2")
    require(not (npu_state.is_a2 or npu_state.is_a5), "an A3")
    require(not device.capturing, "counts from the host cannot be replayed")
    require(ep_world_size == group.size() in (8, 16, 32, 64), "8, 16, 32 or 64 ranks")
    require(local <= 32 and len(sent) == len(received) == local * ep_world_size <= 256, "experts")
    for counts in (sent, received):
        require(2 << 20 <= 2 * hidden_size * sum(counts) <= 100 << 20, "from 2 to 100 MB a rank")
    counts = torch.stack(group.gathered(torch.tensor(sent))).view(ep_world_size, -1, local)
    require(counts[:, group.rank()].flatten().tolist() == received, "it receives what is sent")
    return group, counts


def _all_rows(group, rows, totals):
    return group.gathered(_padded(rows, int(totals.max()), torch.nan))


def _grouped_product(x, weight, counts):
    require(x.dtype == weight.dtype in HALVES and len(x) == counts.sum(), "one type, and all rows")
    parts = zip(x.split(counts.tolist()), weight, strict=True)
    return torch.cat([rows.float() @ matrix.float() for rows, matrix in parts]).to(x.dtype)


@vendor("npu_alltoallv_gmm", dense=["gmm_x", "gmm_weight"])
def all_to_all_then_gemm(gmm_x, gmm_weight, hcom, ep_world_size, send_counts, recv_counts):
    """The rows leave by rank and expert, and are multiplied by expert and then by their sender."""
    sizes = send_counts, recv_counts, gmm_x.shape[1]
    group, counts = _fused_group(hcom, ep_world_size, gmm_weight, *sizes)
    require(len(gmm_x) == sum(send_counts), "the counts cover the rows")
    local, rank = len(gmm_weight), group.rank()
    by_sender = [
        rows[: sent.sum()].split(sent.flatten().tolist())[rank * local :]
        for rows, sent in zip(_all_rows(group, gmm_x, counts.sum((1, 2))), counts, strict=True)
    ]
    arrived = torch.cat([parts[expert] for expert in range(local) for parts in by_sender])
    return _grouped_product(arrived, gmm_weight, counts[:, rank].sum(0)), None, None


@vendor("npu_gmm_alltoallv", dense=["gmm_x", "gmm_weight"])
def gemm_then_all_to_all(gmm_x, gmm_weight, hcom, ep_world_size, send_counts, recv_counts):
    """The rows take the way of `all_to_all_then_gemm` backwards."""
    sizes = send_counts, recv_counts, gmm_weight.shape[2]
    group, counts = _fused_group(hcom, ep_world_size, gmm_weight, *sizes)
    products = _grouped_product(gmm_x, gmm_weight, counts[group.rank()].sum(0))
    by_sender = [
        rows[: sent.sum()].split(sent.T.flatten().tolist())[group.rank() :: ep_world_size]
        for rows, sent in zip(_all_rows(group, products, counts.sum((1, 2))), counts, strict=True)
    ]
    return torch.cat([part for parts in by_sender for part in parts]), None
