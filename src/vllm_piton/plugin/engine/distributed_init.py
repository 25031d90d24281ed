"""Join a worker to the others: vLLM's and Piton's process groups, and its place on the host."""

import os
from copy import copy
from typing import Any

from torch import Tensor, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    get_ep_group,
    get_tp_group,
    init_distributed_environment,
)
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import Device, LocalPlacement
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.ranks import Ranks, world_peers
from vllm_piton.plugin.config.parallel import layout_of
from vllm_piton.settings import ENGINES_ON_HOST


class PitonCommunicator(DeviceCommunicatorBase):
    """Takes the calls that models make on vLLM's tensor-parallel group to Piton's.

    The base class's exchange between experts does nothing, and Piton's experts do their own.
    """

    group: Group

    def all_reduce(self, input_: Tensor) -> Tensor:
        return self.group.all_reduce(input_.reshape(-1, input_.shape[-1])).view(input_.shape)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        x = input_.movedim(dim, -1)
        gathered = self.group.all_gather_columns(x.reshape(-1, x.shape[-1]).contiguous())
        return gathered.view(*x.shape[:-1], -1).movedim(-1, dim)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor:
        return self.all_gather(input_, dim)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.all_reduce(input_.contiguous()).chunk(self.group.size, dim)[self.group.rank]


def _has_expert_group() -> bool:
    try:
        get_ep_group()
    except AssertionError:
        return False
    return True


def init_vllm_groups(config: VllmConfig, rank: int, local_rank: int, address: str) -> None:
    """On gloo for any device, since no tensor of a step passes through them."""
    sizes = config.parallel_config
    # vLLM makes a group for experts only if the model that is served has some.
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft and draft.is_moe:
        config = copy(config)
        config.model_config = draft
    with set_current_vllm_config(config):
        init_distributed_environment(sizes.world_size, rank, address, local_rank, "gloo")
        # The groups of a dense model's engine in this process have none for experts.
        if config.model_config.is_moe and not _has_expert_group():
            destroy_model_parallel()
        # Without one for a sharded cache, for which its layers would prepare kernels of CUDA's.
        ensure_model_parallel_initialized(
            sizes.tensor_parallel_size,
            sizes.pipeline_parallel_size,
            sizes.prefill_context_parallel_size,
        )


def local_placement_of(config: VllmConfig, local_rank: int) -> LocalPlacement:
    """Among the ranks that would compete for the same cores."""
    sizes, own = config.parallel_config, (Host().identity(), os.sched_getaffinity(0))
    hosts = world_peers(layout_of(config)).all_gather_object(own)
    index, count = hosts[: distributed.get_rank()].count(own), hosts.count(own)
    notes: Any = config.additional_config
    if (engines := notes.get(ENGINES_ON_HOST, 1)) > 1:
        index, count = index + count * (sizes.data_parallel_rank_local or 0), count * engines
    cards = sizes.assigned_physical_gpu_ids
    return LocalPlacement(index, count, local_rank, cards[local_rank] if cards else None)


def init_piton_groups(config: VllmConfig, device: Device) -> Ranks:
    ranks = Ranks(layout_of(config), device)
    if isinstance(communicator := get_tp_group().device_communicator, PitonCommunicator):
        communicator.group = ranks.tp_group
    return ranks
