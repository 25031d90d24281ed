"""The operators that compute and communicate at once."""

import os

import torch

from tests.support.ascend import hccl
from tests.support.ascend.operators.gemm import dynamic_quant
from tests.support.ascend.operators.vendor import HALVES, vendor
from tests.support.ascend.state import npu_state, require


@vendor("npu_mm_all_reduce_base", dense=["x1"], tiled=["x2"])
def mm_all_reduce(x1, x2, hcom, bias):
    group = hccl.groups[hcom]
    group.use("hccl")
    require(npu_state.is_a2 and group.size() in (1, 2, 4, 8), "an A2, with up to eight cards")
    require(x1.dtype == x2.dtype in HALVES and (bias is None or bias.dtype == x1.dtype), "one type")
    product = x1.double() @ x2.double() + (0 if bias is None else bias)
    return sum(group.gathered(product)).to(x1.dtype)


def _aligned(size, multiple):
    return size + -size % multiple


def _require_limits(rows, width, top_k, ranks, experts, algorithm):
    local, by_hierarchy = experts // ranks, algorithm == "hierarchy"
    require(experts % ranks == 0 and 0 < top_k <= min(16, experts), "even experts, and top-k")
    token = 2 * width + 16 * _aligned(top_k, 8)
    if npu_state.is_a2 and by_hierarchy:
        legal = ranks in (16, 32, 64) and width <= 10240 and width % 32 == 0 and rows <= 512
        needed = (experts + ranks // 4) * _aligned(rows * token, 512) + (8 << 20)
    elif npu_state.is_a2:
        legal = algorithm == "fullmesh" and width <= 7168 and width % 32 == 0 and rows <= 256
        needed = 2 * (rows * ranks * min(local, top_k) * width * 2 + (2 << 20))
    elif by_hierarchy:
        legal = ranks % 16 == 0 and experts <= 512 and 1024 <= width <= 8192 and rows <= 256
        needed = experts * rows * token + (404 << 20)
    else:
        legal = algorithm == "" and ranks >= 2 and 1024 <= width <= 8192 and rows <= 512
        sent, returned = _aligned(_aligned(2 * width, 32) + 64, 512), _aligned(2 * width, 512)
        needed = 2 * rows * (experts * sent + (top_k + 1) * returned)
    require(legal and experts <= 1024, f"MC2 has no {algorithm!r} of these sizes on this chip")
    require(needed <= int(os.environ.get("HCCL_BUFFSIZE", 200)) << 20, "HCCL_BUFFSIZE is too small")


def _group(name, size, rank):
    group = hccl.groups[name]
    group.use("mc2")
    require((group.size(), group.rank(), group.megabytes) == (size, rank, None), "MC2's group")
    return group


def _require_tp_group(group_ep, *tp):
    """The page calls these arguments reserved, but the A3's combine fails without them."""
    expected = ("", 0, 0) if npu_state.is_a2 else (group_ep, 1, 0)
    require(tp == expected, "a TP group of one rank, except on an A2")


def _has_shares(algorithm):
    return npu_state.is_a2 or npu_state.is_a5 or algorithm == "hierarchy"


def _most_rows(group, own, global_bs, algorithm):
    most = global_bs // group.size() or own
    require(global_bs % group.size() == 0 and own <= most, "global_bs is the most rows, by ranks")
    require(not global_bs or algorithm != "hierarchy", "a hierarchy takes equal rows")
    everyones = group.gathered(torch.tensor([most, global_bs]))
    require(all(each.equal(everyones[0]) for each in everyones), "equal rows, or one global_bs")
    return most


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
):
    group, top_k = _group(group_ep, ep_world_size, ep_rank_id), expert_ids.shape[1]
    rows = _most_rows(group, len(x), global_bs, comm_alg)
    _require_limits(rows, x.shape[1], top_k, ep_world_size, moe_expert_num, comm_alg)
    require(x.dtype in HALVES and expert_ids.dtype == torch.int32, "the types of dispatch")
    require(0 <= expert_ids.min() <= expert_ids.max() < moe_expert_num, "each expert exists")
    require(all(len(set(own)) == top_k for own in expert_ids.tolist()), "a row's experts differ")
    _require_tp_group(group_ep, group_tp, tp_world_size, tp_rank_id)
    has_shares = _has_shares(comm_alg)
    require((expert_scales is not None) == has_shares and quant_mode in (0, 2), "shares, rounding")
    npu_state.calls[f"mc2 {comm_alg}"] += 1

    local = moe_expert_num // ep_world_size
    room = rows * ep_world_size * min(local, top_k)
    own = torch.cat(group.gathered(_padded(expert_ids, rows, -1))).flatten() - ep_rank_id * local
    here = ((own >= 0) & (own < local)).nonzero()[:, 0]
    origins = here[own[here].argsort(stable=True)]
    everyones = torch.cat(group.gathered(_padded(x, rows, torch.nan)))
    arrived = _padded(everyones[origins // top_k], room, torch.nan)
    arrived, scales = dynamic_quant(arrived) if quant_mode else (arrived, torch.empty(room))
    leaving = (expert_ids // local != ep_rank_id).sum().item()
    npu_state.sent += leaving * (arrived[0].nbytes + 4 * bool(quant_mode))
    counts = own[here].bincount(minlength=local)
    spare = (
        rows * ep_world_size * 2 * top_k * (ep_world_size // 8) * has_shares * (not npu_state.is_a5)
    )
    return (
        arrived,
        scales,
        _padded(origins.int(), room * 128, -1),
        counts if expert_token_nums_type else counts.cumsum(0),
        torch.zeros(moe_expert_num + spare, dtype=torch.int32),
        torch.zeros(tp_world_size, dtype=torch.int32),
        torch.empty(room * has_shares),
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
):
    group, top_k = _group(group_ep, ep_world_size, ep_rank_id), expert_ids.shape[1]
    rows = _most_rows(group, len(expert_ids), global_bs, comm_alg)
    _require_limits(rows, expand_x.shape[1], top_k, ep_world_size, moe_expert_num, comm_alg)
    require(expand_x.dtype in HALVES and expert_scales.dtype == torch.float32, "the types")
    require(len(ep_send_counts) >= moe_expert_num, "the counts of dispatch")
    require((expand_scales is not None) == _has_shares(comm_alg), "the shares")
    _require_tp_group(group_ep, group_tp, tp_world_size, tp_rank_id)
    tp_counts = None if tp_send_counts is None else (tp_send_counts.dtype, *tp_send_counts.shape)
    require(npu_state.is_a2 or tp_counts == (torch.int32, 1), "a count for the TP group's one rank")
    origins = assist_info_for_combine[assist_info_for_combine >= 0]
    npu_state.sent += (origins // (rows * top_k) != ep_rank_id).sum().item() * expand_x[0].nbytes
    results = torch.zeros(ep_world_size * rows * top_k, expand_x.shape[1])
    results[origins] = expand_x[: len(origins)].float()
    own = sum(group.gathered(results)).view(ep_world_size, rows, top_k, -1)[ep_rank_id]
    return torch.einsum("tk,tkh->th", expert_scales, own[: len(expert_ids)]).to(expand_x.dtype)
