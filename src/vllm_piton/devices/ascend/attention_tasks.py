"""How attention is issued: at once, or as a task of a graph that each replay renews.

A graph keeps the values that the host had at capture, and the fused attention takes its lengths
from the host.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch_npu
from torch import Tensor

Arguments = dict[str, Any]


class AttentionLauncher(Protocol):
    def attention(self, fixed: Arguments, varying: Callable[[], Arguments]) -> tuple[Tensor, ...]:
        """The fused attention's result and its log-sum-exp, both valid until the next call.

        `varying` reads from the host what changes from step to step.
        """

    def lengths_on_device(self, lengths: Tensor, device: torch.device) -> Tensor:
        """A copy on the device of a run's lengths."""


def _activation_names(fixed: Arguments) -> list[str]:
    """The arguments that are temporaries. Keys are too, if they have no cache."""
    names = ["query", "query_rope", *(() if "block_size" in fixed else ("key", "value"))]
    return [name for name in names if name in fixed]


class EagerLauncher:
    def attention(self, fixed: Arguments, varying: Callable[[], Arguments]) -> tuple[Tensor, ...]:
        queries = {name: fixed[name].contiguous() for name in _activation_names(fixed)}
        return torch_npu.npu_fused_infer_attention_score_v2(**fixed | queries | varying())

    def lengths_on_device(self, lengths: Tensor, device: torch.device) -> Tensor:
        return lengths.to(device)


class StagingBuffers:
    """The memory that all the tasks of all graphs work in, one after another.

    A task holds on to its tensors. Were they temporaries, no later layer could reuse their memory.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def like(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, on: Tensor) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = on.new_empty(size, dtype=torch.uint8)
        return self._buffers[name][:size].view(dtype).view(shape)

    def workspace(self, needed: Tensor) -> Tensor:
        if "workspace" not in self._buffers or self._buffers["workspace"].nbytes < needed.nbytes:
            self._buffers["workspace"] = needed
        return self._buffers["workspace"]


class _Task:
    def __init__(self, issue: Callable[[], object]) -> None:
        self._issue, self._renewed = issue, torch_npu.npu.ExternalEvent()
        stream = torch_npu.npu.current_stream()
        self._renewed.wait(stream)
        self._renewed.reset(stream)
        torch_npu.npu.graph_task_group_begin(stream)
        issue()
        self._handle = torch_npu.npu.graph_task_group_end(stream)

    def renew(self, stream: Any) -> None:
        torch_npu.npu.graph_task_update_begin(stream, self._handle)
        self._issue()
        torch_npu.npu.graph_task_update_end(stream)
        self._renewed.record(stream)


class GraphTasks:
    """The issuer while the graphs of one row count are captured."""

    def __init__(self, staging: StagingBuffers, rows: int, device: torch.device) -> None:
        self._staging = staging
        self._tasks: list[_Task] = []
        # Made before the capture: in the pool, a graph's earlier temporaries could overwrite it.
        self._lengths = torch.ones(rows, dtype=torch.int32, device=device)
        self._host_lengths: Tensor | None = None

    def attention(self, fixed: Arguments, varying: Callable[[], Arguments]) -> tuple[Tensor, ...]:
        query, staging = fixed["query"], self._staging
        fixed = fixed | {
            name: staging.like(name, fixed[name].shape, query.dtype, query).copy_(fixed[name])
            for name in _activation_names(fixed)
        }
        heads, packed = fixed["num_query_heads"], fixed["input_layout"] == "TND"
        sums = (len(query), heads, 1) if packed else (len(query), heads, 1, 1)
        results = [
            staging.like("out", query.shape, query.dtype, query),
            staging.like(
                "sums", sums if fixed["return_softmax_lse"] else (1,), torch.float32, query
            ),
        ]
        workspace = staging.workspace(
            torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace(**fixed | varying())
        )
        issue = torch_npu.npu_fused_infer_attention_score_v2.out
        self._tasks.append(
            _Task(lambda: issue(**fixed | varying(), workspace=workspace, out=results))
        )
        return tuple(results)

    def lengths_on_device(self, lengths: Tensor, device: torch.device) -> Tensor:
        self._host_lengths = lengths
        return self._lengths

    def update(self, stream: Any) -> None:
        """Before each replay, on a stream that the graphs do not run on."""
        if self._host_lengths is not None:
            self._lengths.copy_(self._host_lengths)
        if self._tasks:
            # The last replay may still be reading them.
            torch_npu.npu.current_stream().synchronize()
        with torch_npu.npu.stream(stream):
            for task in self._tasks:
                task.renew(stream)
