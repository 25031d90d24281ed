"""HCCL's groups, and the vendor's operators that compute and communicate at once (MC2)."""

import os
from collections.abc import Callable
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_piton import ops
from vllm_piton.devices.ascend.chips import Chip, Mc2
from vllm_piton.devices.ascend.gemm import CUMULATIVE_COUNTS, SortedTokens
from vllm_piton.devices.ascend.moe import ExpertWeights
from vllm_piton.devices.ascend.weights import AscendWeight
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.errors import StartupError
from vllm_piton.settings import Settings

BUFFER_VARIABLE = "HCCL_BUFFSIZE"
_USUAL_MEGABYTES = 200
_MEGABYTES = MappingProxyType({"data": 50, "balancing": 100})
_MOST_CHOSEN = 16
_FUSED_REDUCTION_RANKS = 2, 4, 8
_DYNAMIC_ROUNDING = 2


def options_for(purpose: str, settings: Settings) -> Any:
    # MC2 goes by the variable alone.
    if purpose == "experts":
        return None
    sizes: dict[Any, int] = {**_MEGABYTES, **settings.hccl_buffer_megabytes}
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": sizes.get(purpose, _USUAL_MEGABYTES)}
    return options


def communicator_of(group: ProcessGroup) -> str:
    """The first call creates it, with its buffers."""
    backend: Any = group._get_backend(torch.device("npu"))
    return backend.get_hccl_comm_name(group.rank())


class SideSender:
    """Sends round a ring on a stream of its own."""

    @cached_property
    def _stream(self) -> Any:
        return torch_npu.npu.Stream()

    def __call__(self, arriving: Tensor, x: Tensor, group: str) -> Callable[[], object]:
        self._stream.wait_stream(torch_npu.npu.current_stream())
        with torch_npu.npu.stream(self._stream):
            # This holds up the stream, and not the host.
            ops.ring_shift_async(arriving, x, group).wait()
        return lambda: torch_npu.npu.current_stream().wait_stream(self._stream)


def algorithm_of(chip: Chip, settings: Settings) -> Mc2 | None:
    return chip.hierarchical_mc2 if settings.enable_mc2_hierarchy_comm else chip.mc2


def mc2_max_tokens(chip: Chip, mc2: Mc2 | None, mixture: MoEShape) -> int | str:
    """The most rows of a rank that it takes, or why it takes none."""
    places = mixture.ep_size * mixture.num_local_experts
    if mc2 is None or mixture.ep_size not in mc2.ep_sizes:
        return f"the {chip.name} does not have it for {mixture.ep_size} ranks"
    if mixture.hidden_size not in mc2.hidden_sizes:
        return f"the {chip.name} does not have it for rows of {mixture.hidden_size}"
    if places > mc2.max_num_experts or mixture.top_k > _MOST_CHOSEN:
        return f"it takes {mc2.max_num_experts} experts at most, and {_MOST_CHOSEN} for a row"
    given = os.environ.get(BUFFER_VARIABLE, "").strip() or str(_USUAL_MEGABYTES)
    if not given.isdecimal():
        raise StartupError(f"{BUFFER_VARIABLE} is {given!r}. Set it to a number of megabytes.")
    # This bounds the formulas of all the algorithms.
    row_bytes = 2 * (places + mixture.top_k + 1) * (2 * mixture.hidden_size + 1024)
    rows = ((int(given) - mc2.reserved_megabytes) << 20) // row_bytes
    return min(rows, mc2.max_num_tokens) if rows > 0 else f"{BUFFER_VARIABLE} is only {given}"


def moe_all_to_all(
    chip: Chip, mc2: Mc2 | None, x: Tensor, shares: Tensor, chosen: Tensor, *rest: Any
) -> Tensor:
    assert mc2, "the device offers no rows without it"
    stacks, (most_rows, slots, size, name) = ExpertWeights(*rest[:-4]), rest[-4:]
    group, shares = ops.process_group(name), shares.contiguous()
    common = {
        "group_ep": communicator_of(group),
        "ep_world_size": size,
        "ep_rank_id": group.rank(),
        "moe_expert_num": len(slots),
        "global_bs": most_rows * size,
        "comm_alg": mc2.algorithm,
    }
    if mc2.needs_tp_group:
        common |= {"group_tp": common["group_ep"], "tp_world_size": 1, "tp_rank_id": 0}
    # Padding must name experts too, and different ones. Its results go nowhere.
    anywhere = torch.arange(chosen.numel(), dtype=chosen.dtype, device=x.device) % len(slots)
    chosen = chosen.where(chosen >= 0, anywhere.view(chosen.shape))
    dispatched = torch_npu.npu_moe_distribute_dispatch_v2(
        x.contiguous(),
        chosen,
        expert_scales=shares if mc2.sends_topk_weights else None,
        quant_mode=_DYNAMIC_ROUNDING * stacks.rounds_by_row,
        expert_token_nums_type=CUMULATIVE_COUNTS,
        **common,
    )
    rows, scales, origins, ends, counts, tp_counts, sent_shares = dispatched
    ends = ends[: stacks.experts]

    @cache
    def owners() -> Tensor:
        nths = torch.arange(len(rows), device=x.device)
        return torch.searchsorted(ends, nths, right=True).clamp(max=stacks.experts - 1)

    row_scales = scales if stacks.rounds_by_row else None
    given = SortedTokens(rows, ends, CUMULATIVE_COUNTS, owners, x.dtype, row_scales)
    return torch_npu.npu_moe_distribute_combine_v2(
        stacks.results(chip, given),
        chosen,
        origins,
        counts,
        shares,
        tp_send_counts=tp_counts if mc2.needs_tp_group else None,
        expand_scales=sent_shares if mc2.sends_topk_weights else None,
        **common,
    )


def linear_all_reduce(
    chip: Chip,
    x: Tensor,
    weight: AscendWeight,
    bias: Tensor | None,
    width: int,
    dtype: torch.dtype,
    name: str,
) -> Tensor:
    matrix, group = weight.data, ops.process_group(name)
    fits = x.dtype == matrix.dtype == dtype and group.size() in _FUSED_REDUCTION_RANKS
    if not fits or not chip.has("npu_mm_all_reduce_base"):
        return ops.all_reduce(ops.linear(x, weight, bias, width, dtype), name)
    own = None if bias is None else bias.to(dtype)
    return torch_npu.npu_mm_all_reduce_base(
        x.contiguous(), matrix, communicator_of(group), bias=own
    )
