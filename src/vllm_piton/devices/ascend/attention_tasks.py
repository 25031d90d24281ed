"""Launches FIA eagerly, or as an ACL graph task whose arguments are updated for each replay.

FIA takes its sequence lengths as host lists, and an ACL graph freezes host values at capture.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.copies import AscendCopies, pinned_like
from vllm_piton.devices.ascend.timeline import Fence

Arguments = dict[str, Any]


class AttentionLauncher(Protocol):
    """Decides how FIA is launched: `EagerLauncher` at once, or `GraphTasks` during capture."""

    copies: AscendCopies

    def attention(
        self,
        fixed: Arguments,
        varying: Callable[[], Arguments],
        out: Tensor | None = None,
        extremes: Callable[[], Sequence[Arguments]] = tuple,
    ) -> tuple[Tensor, ...]:
        """Launch torch_npu's fused infer attention (FIA). Return its output and log-sum-exp.

        `fixed` holds the keyword arguments that a graph captures. `varying` returns those that
        change each step, such as the sequence lengths on the host, and must hold no temporary.
        `extremes` returns further values for them, which the workspace must be large enough for.
        If the caller has a place for the output, it passes that as `out`.
        """

    def lengths_on_device(self, lengths: Tensor) -> Tensor:
        """Return a device copy of a run's sequence lengths."""


def _with_contiguous_activations(fixed: Arguments) -> Arguments:
    """K and V count as activations too when there is no KV cache."""
    names = "query", "query_rope", *(() if "block_size" in fixed else ("key", "value"))
    return fixed | {name: fixed[name].contiguous() for name in names if name in fixed}


class EagerLauncher:
    """Launches FIA immediately."""

    def __init__(self, copies: AscendCopies) -> None:
        self.copies = copies

    def attention(
        self,
        fixed: Arguments,
        varying: Callable[[], Arguments],
        out: Tensor | None = None,
        extremes: Callable[[], Sequence[Arguments]] = tuple,
    ) -> tuple[Tensor, ...]:
        arguments = _with_contiguous_activations(fixed) | varying()
        result, lse = torch_npu.npu_fused_infer_attention_score_v2(**arguments)
        return result if out is None else out.copy_(result.view(out.shape)), lse

    def lengths_on_device(self, lengths: Tensor) -> Tensor:
        return self.copies.upload(lengths)[0]


class Workspace:
    """The workspace that the FIA tasks of all ACL graphs share, since they run one at a time."""

    def __init__(self) -> None:
        self._largest: Tensor | None = None

    def at_least(self, needed: Tensor) -> Tensor:
        """Return the largest workspace so far, which may be `needed` itself."""
        if self._largest is None or self._largest.nbytes < needed.nbytes:
            self._largest = needed
        return self._largest


def _unowned(value: Any) -> Any:
    """Return a tensor's alias that does not keep its memory, so later layers can reuse that."""
    return torch_npu._C._weak_ref_tensor(value) if isinstance(value, Tensor) else value


class Task:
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
        """Give the task this step's arguments. No earlier replay may still be running.

        `stream` is the current stream, and not the one that the graph replays on.
        """
        torch_npu.npu.graph_task_update_begin(stream, self._handle)
        self._issue()
        torch_npu.npu.graph_task_update_end(stream)
        self.release(stream)

    def release(self, stream: Any) -> None:
        """Let the replay run the task, with the arguments that it has."""
        self._updated.record(stream)


class GraphTasks:
    """The launcher during the capture of one ACL graph. It records FIA as `tasks`."""

    def __init__(self, copies: AscendCopies, workspace: Workspace, lengths: Tensor) -> None:
        """`lengths` [n, num_tokens] has room for n tensors of sequence lengths, in int32.

        It must lie outside the graphs' memory pool.
        """
        self.copies, self._workspace, self._unused_lengths = copies, workspace, list(lengths)
        # Sequence lengths on the host and their copy on the device, by the address on the host.
        self._lengths: dict[int, tuple[Tensor, Tensor]] = {}
        self.tasks: list[Task] = []

    def attention(
        self,
        fixed: Arguments,
        varying: Callable[[], Arguments],
        out: Tensor | None = None,
        extremes: Callable[[], Sequence[Arguments]] = tuple,
    ) -> tuple[Tensor, ...]:
        fixed = _with_contiguous_activations(fixed)
        query, layout = fixed["query"], fixed["input_layout"]
        shape = query.transpose(0, 1).shape if layout == "TND_NTD" else query.shape
        lse_shape = (len(query), fixed["num_query_heads"], *[1] * (1 if "TND" in layout else 2))
        is_direct = out is not None and out.is_contiguous()
        result = out.view(shape) if out is not None and is_direct else query.new_empty(shape)
        lse = query.new_empty(lse_shape if fixed["return_softmax_lse"] else 1, dtype=torch.float32)
        for lengths in (varying(), *extremes()):
            workspace = self._workspace.at_least(
                torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace(**fixed | lengths)
            )
        kept = {name: _unowned(value) for name, value in fixed.items()}
        kept |= {"workspace": workspace, "out": [_unowned(result), _unowned(lse)]}
        issue = torch_npu.npu_fused_infer_attention_score_v2.out
        self.tasks.append(Task(lambda: issue(**kept, **varying())))
        if out is not None and not is_direct:
            out.copy_(result.view(out.shape))
        return result if out is None else out, lse

    def update_tasks(self, stream: Any, last_replay: Fence | None) -> None:
        """Update each task on `stream` for the replay just launched, once the last has ended."""
        num_updated = 0
        with torch_npu.npu.stream(stream):
            try:
                if last_replay:
                    last_replay.wait()
                for task in self.tasks:
                    task.update(stream)
                    num_updated += 1
            finally:
                # After an error or a signal, the NPU would wait here forever, and so would exit.
                for task in self.tasks[num_updated:]:
                    task.release(stream)

    def lengths_on_device(self, lengths: Tensor) -> Tensor:
        if (address := lengths.data_ptr()) not in self._lengths:
            self._lengths[address] = lengths, self._unused_lengths.pop()
        return self._lengths[address][1]

    def upload_lengths(self) -> None:
        """Refresh what `lengths_on_device` has returned. Call this before each replay."""
        for on_host, on_device in self._lengths.values():
            on_device.copy_(pinned_like(on_host).copy_(on_host), non_blocking=True)
