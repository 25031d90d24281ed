"""Launches FIA eagerly, or as an ACL graph task whose arguments are updated for each replay.

FIA takes its sequence lengths as host lists, and an ACL graph freezes host values at capture.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch_npu
from torch import Tensor

Arguments = dict[str, Any]


class AttentionLauncher(Protocol):
    """Decides how FIA is launched: `EagerLauncher` at once, or `GraphTasks` during capture."""

    def attention(self, fixed: Arguments, varying: Callable[[], Arguments]) -> tuple[Tensor, ...]:
        """Launch torch_npu's fused infer attention (FIA). Return its output and log-sum-exp.

        Both are valid until the next call. `fixed` holds the keyword arguments that a graph
        captures. `varying` returns those that change each step, such as the sequence lengths on the
        host.
        """

    def lengths_on_device(self, lengths: Tensor, device: torch.device) -> Tensor:
        """Return a device copy of a run's sequence lengths."""


def _activation_names(fixed: Arguments) -> list[str]:
    """Return the arguments that are temporaries. K and V are too when there is no KV cache."""
    names = ["query", "query_rope", *(() if "block_size" in fixed else ("key", "value"))]
    return [name for name in names if name in fixed]


class EagerLauncher:
    """Launches FIA immediately."""

    def attention(self, fixed: Arguments, varying: Callable[[], Arguments]) -> tuple[Tensor, ...]:
        queries = {name: fixed[name].contiguous() for name in _activation_names(fixed)}
        return torch_npu.npu_fused_infer_attention_score_v2(**fixed | queries | varying())

    def lengths_on_device(self, lengths: Tensor, device: torch.device) -> Tensor:
        return lengths.to(device)


class StagingBuffers:
    """Buffers that the FIA tasks of all ACL graphs share, since they run one at a time.

    A task keeps its tensors alive. If those were graph temporaries, no later layer could reuse
    their memory.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def like(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, on: Tensor) -> Tensor:
        """Return a view of the buffer `name`, growing it on the device of `on` if needed."""
        size = torch.Size(shape).numel() * dtype.itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = on.new_empty(size, dtype=torch.uint8)
        return self._buffers[name][:size].view(dtype).view(shape)

    def workspace(self, needed: Tensor) -> Tensor:
        """Return the largest FIA workspace so far, which may be `needed` itself."""
        if "workspace" not in self._buffers or self._buffers["workspace"].nbytes < needed.nbytes:
            self._buffers["workspace"] = needed
        return self._buffers["workspace"]


class _Task:
    """One captured FIA launch. A replay waits at it until `update` has been called."""

    def __init__(self, issue: Callable[[], object]) -> None:
        self._issue, self._updated = issue, torch_npu.npu.ExternalEvent()
        stream = torch_npu.npu.current_stream()
        self._updated.wait(stream)
        self._updated.reset(stream)
        torch_npu.npu.graph_task_group_begin(stream)
        issue()
        self._handle = torch_npu.npu.graph_task_group_end(stream)

    def update(self, stream: Any) -> None:
        torch_npu.npu.graph_task_update_begin(stream, self._handle)
        self._issue()
        torch_npu.npu.graph_task_update_end(stream)
        self._updated.record(stream)


class GraphTasks:
    """The launcher during capture of one token count's ACL graphs. It records FIA as tasks."""

    def __init__(self, staging: StagingBuffers, num_tokens: int, device: torch.device) -> None:
        self._staging = staging
        self._tasks: list[_Task] = []
        # Allocated before capture: in the graph pool, earlier temporaries could overwrite it.
        self._lengths = torch.ones(num_tokens, dtype=torch.int32, device=device)
        self._host_lengths: Tensor | None = None

    def attention(self, fixed: Arguments, varying: Callable[[], Arguments]) -> tuple[Tensor, ...]:
        query, staging = fixed["query"], self._staging
        fixed = fixed | {
            name: staging.like(name, fixed[name].shape, query.dtype, query).copy_(fixed[name])
            for name in _activation_names(fixed)
        }
        num_heads, packed = fixed["num_query_heads"], fixed["input_layout"] == "TND"
        lse_shape = (len(query), num_heads, 1) if packed else (len(query), num_heads, 1, 1)
        results = [
            staging.like("out", query.shape, query.dtype, query),
            staging.like(
                "lse", lse_shape if fixed["return_softmax_lse"] else (1,), torch.float32, query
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
        """Refresh all tasks with the current lengths. Call this before each replay.

        `stream` must not be the stream that the graphs replay on.
        """
        if self._host_lengths is not None:
            self._lengths.copy_(self._host_lengths)
        if self._tasks:
            # The previous replay may still be reading the tasks' arguments.
            torch_npu.npu.current_stream().synchronize()
        with torch_npu.npu.stream(stream):
            for task in self._tasks:
                task.update(stream)
