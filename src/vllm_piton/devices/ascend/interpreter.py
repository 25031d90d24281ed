"""Launches a graph's nodes one by one on NPU streams, eagerly or under ACL graph capture."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.ascend.stream_schedule import Prefetch, ScheduledNode
from vllm_piton.graph.ir import Buffer, View
from vllm_piton.graph.plan import Plan


class Interpreter:
    """Runs scheduled nodes and owns their temporaries.

    The vendor's operators allocate their outputs, so most temporaries adopt that storage instead of
    a place in the memory plan.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._shared_expert_stream = torch_npu.npu.Stream()
        self._prefetch_stream = torch_npu.npu.Stream()
        self._unjoined: set[Any] = set()
        self._live: dict[Buffer, torch.UntypedStorage] = {}
        self._constants: dict[View, Tensor] = {}

    def run(self, items: Iterable[ScheduledNode], num_tokens: int) -> None:
        """Launch `items` in order, then join the side streams and free all temporaries."""
        try:
            for item in items:
                self.issue(item, num_tokens)
        finally:
            for stream in list(self._unjoined):
                self._join(stream)
            self._live.clear()

    def issue(self, item: ScheduledNode, num_tokens: int) -> None:
        """Launch one node on its stream, with its waits, its prefetch and its frees."""
        if item.joins:
            self._join(self._shared_expert_stream)
        if item.forks:
            self._fork(self._shared_expert_stream)
        if item.prefetch:
            self._prefetch(item.prefetch, num_tokens)
        if item.awaits_broadcasts:
            self._join(self._prefetch_stream)
        stream = self._shared_expert_stream if item.on_side_stream else None
        if item.node.op is ops.broadcast.overload:
            self._fork(stream := self._prefetch_stream)
        with torch_npu.npu.stream(stream) if stream else nullcontext():
            for view, result in item.node.call(
                num_tokens, partial(self._tensor, num_tokens=num_tokens)
            ):
                self._keep(view, result, num_tokens)
        for buffer in item.frees:
            self._live.pop(buffer, None)

    def _prefetch(self, prefetch: Prefetch, num_tokens: int) -> None:
        self._fork(self._prefetch_stream)
        with torch_npu.npu.stream(self._prefetch_stream):
            torch_npu.npu_prefetch(self._tensor(prefetch.weight, num_tokens), None, prefetch.size)

    def _fork(self, stream: Any) -> None:
        stream.wait_stream(torch_npu.npu.current_stream())
        self._unjoined.add(stream)

    def _join(self, stream: Any) -> None:
        torch_npu.npu.current_stream().wait_stream(stream)
        self._unjoined.discard(stream)

    def _keep(self, view: View, result: Tensor, num_tokens: int) -> None:
        unallocated = not self._plan.has_place(view.buffer) and view.buffer not in self._live
        if unallocated and view.describes(result, num_tokens):
            self._live[view.buffer] = result.untyped_storage()
        else:
            self._tensor(view, num_tokens).copy_(result)

    def _tensor(self, view: View, num_tokens: int) -> Tensor:
        buffer = view.buffer
        if view in self._constants:
            return self._constants[view]
        if self._plan.has_place(buffer):
            tensor = self._plan.tensor(view, num_tokens)
            if view.has_static_layout and not view.has_token_dim:
                self._constants[view] = tensor
            return tensor
        if buffer not in self._live:
            self._live[buffer] = buffer.new_storage(num_tokens, self._plan.arena.device)
        return view.tensor(num_tokens, self._live[buffer])
