"""HCCL groups, the choice of MC2's algorithm, and the fused GEMM and all-reduce."""

from collections.abc import Callable
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_piton import ops
from vllm_piton.devices.ascend.chips import Chip, Mc2
from vllm_piton.devices.ascend.mc2_limits import DEFAULT_MEGABYTES
from vllm_piton.devices.ascend.weights import AscendWeight
from vllm_piton.settings import Settings

_MEGABYTES = MappingProxyType({"data": 50, "balancing": 100})
_FUSED_REDUCTION_RANKS = 2, 4, 8


def options_for(purpose: str, settings: Settings) -> Any:
    """Return the HCCL options that set the buffer size of a process group such as "tensor".

    Return None for "experts": MC2 takes its buffer size only from HCCL_BUFFSIZE.
    """
    if purpose == "experts":
        return None
    sizes: dict[Any, int] = {**_MEGABYTES, **settings.hccl_buffer_megabytes}
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": sizes.get(purpose, DEFAULT_MEGABYTES)}
    return options


def communicator_of(group: ProcessGroup) -> str:
    """Return the name of the group's HCCL communicator. The first call allocates its buffers."""
    backend: Any = group._get_backend(torch.device("npu"))
    return backend.get_hccl_comm_name(group.rank())


class SideSender:
    """Runs a ring shift on a side stream. A call returns a function that joins that stream."""

    @cached_property
    def _stream(self) -> Any:
        return torch_npu.npu.Stream()

    def __call__(self, arriving: Tensor, x: Tensor, group: str) -> Callable[[], object]:
        self._stream.wait_stream(torch_npu.npu.current_stream())
        with torch_npu.npu.stream(self._stream):
            # The wait blocks the side stream, not the host.
            ops.ring_shift_async(arriving, x, group).wait()
        return lambda: torch_npu.npu.current_stream().wait_stream(self._stream)


def algorithm_of(chip: Chip, settings: Settings) -> Mc2 | None:
    """Return the MC2 algorithm that the settings select, or None if the chip lacks it."""
    return chip.hierarchical_mc2 if settings.enable_mc2_hierarchy_comm else chip.mc2


def linear_all_reduce(
    chip: Chip,
    x: Tensor,
    weight: AscendWeight,
    bias: Tensor | None,
    out_features: int,
    dtype: torch.dtype,
    group_name: str,
) -> Tensor:
    """Run `ops.linear_all_reduce`, as one MC2 operator where the chip and the dtypes allow."""
    matrix, group = weight.data, ops.process_group(group_name)
    fits = x.dtype == matrix.dtype == dtype and group.size() in _FUSED_REDUCTION_RANKS
    if not fits or not chip.has("npu_mm_all_reduce_base"):
        return ops.all_reduce(ops.linear(x, weight, bias, out_features, dtype), group_name)
    cast_bias = None if bias is None else bias.to(dtype)
    return torch_npu.npu_mm_all_reduce_base(
        x.contiguous(), matrix, communicator_of(group), bias=cast_bias
    )
