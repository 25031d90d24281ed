"""Distributed start-up: vLLM's process groups, Piton's, and a rank's placement on its host."""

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
    """Forwards the collectives that model code calls on vLLM's TP group to Piton's `Group`.

    The base class's MoE dispatch and combine do nothing. Piton's MoE layers run their own.
    """

    group: Group

    def all_reduce(self, input_: Tensor) -> Tensor:
        return self.group.all_reduce(input_.reshape(-1, input_.shape[-1])).view(input_.shape)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        x = input_.movedim(dim, -1)
        gathered = self.group.all_gather_columns(x.reshape(-1, x.shape[-1]).contiguous())
        return gathered.view(*x.shape[:-1], -1).movedim(-1, dim)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor:
        """All-gather along `dim`, so every rank gets the result, and not only `dst`."""
        return self.all_gather(input_, dim)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.all_reduce(input_.contiguous()).chunk(self.group.size, dim)[self.group.rank]


def _has_ep_group() -> bool:
    try:
        get_ep_group()
    except AssertionError:
        return False
    return True


def init_vllm_groups(config: VllmConfig, rank: int, local_rank: int, address: str) -> None:
    """Create vLLM's process groups, on gloo for any device: no step's tensors use them."""
    parallel = config.parallel_config
    # vLLM creates an EP group only if the config's model is an MoE, but the drafter may be one.
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft and draft.is_moe:
        config = copy(config)
        config.model_config = draft
    with set_current_vllm_config(config):
        init_distributed_environment(parallel.world_size, rank, address, local_rank, "gloo")
        # Groups that a dense model's engine has created in this process lack the EP group.
        if config.model_config.is_moe and not _has_ep_group():
            destroy_model_parallel()
        # No DCP group: with one, vLLM's layers would prepare CUDA kernels.
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
        )


def local_placement_of(config: VllmConfig, local_rank: int) -> LocalPlacement:
    """Return this rank's index among the ranks that share its CPU cores, and any assigned NPU."""
    parallel, cpu_set = config.parallel_config, (Host().identity(), os.sched_getaffinity(0))
    cpu_sets = world_peers(layout_of(config)).all_gather_object(cpu_set)
    index, count = cpu_sets[: distributed.get_rank()].count(cpu_set), cpu_sets.count(cpu_set)
    additional: Any = config.additional_config
    if (num_engines := additional.get(ENGINES_ON_HOST, 1)) > 1:
        index, count = index + count * (parallel.data_parallel_rank_local or 0), count * num_engines
    npu_ids = parallel.assigned_physical_gpu_ids
    return LocalPlacement(index, count, local_rank, npu_ids[local_rank] if npu_ids else None)


def init_piton_groups(config: VllmConfig, device: Device) -> Ranks:
    """Create Piton's process groups, and route vLLM's TP collectives to them."""
    ranks = Ranks(layout_of(config), device)
    if isinstance(communicator := get_tp_group().device_communicator, PitonCommunicator):
        communicator.group = ranks.tp_group
    return ranks
