"""What passes along an engine's ranks in a step: activations forwards, and the tokens back."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from vllm_piton import ops
from vllm_piton.batch.request import DraftState, Failure, Request
from vllm_piton.batch.step import Step
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.ranks import Ranks

# In the place of a token.
_FAILED = -2


class PipelineLink:
    """Between a rank and those with its place in the stages before and after."""

    def __init__(self, stages: Group) -> None:
        self._stages = stages
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def open(self, device: torch.device) -> None:
        """A connection may take its buffers at its first use, which must precede the cache's."""
        probe = torch.zeros(1, device=device)
        if self._stages.rank:
            self.receive(probe)
        if self._stages.rank < self._stages.size - 1:
            self.send(probe)
            self._sending.pop()[0].wait()

    def receive(self, into: Tensor) -> None:
        group = ops.process_group(self._stages.name)
        distributed.recv(into, group=group, group_src=self._stages.rank - 1)

    def send(self, activations: Tensor) -> None:
        """Without waiting, so that this stage can start on the next step."""
        group, own = ops.process_group(self._stages.name), activations.clone()
        work = distributed.isend(own, group=group, group_dst=self._stages.rank + 1)
        self._sending.append((work, own))
        if len(self._sending) > self._stages.size:
            self._sending.popleft()[0].wait()


class _PendingBroadcast(NamedTuple):
    step: Step
    values: Tensor
    work: Any
    apply: Callable[[Step, Any], None]


def _commit(step: Step, drawn: list[int]) -> None:
    for draw, token in zip(step.sample_points, drawn, strict=True):
        if token == _FAILED:
            draw.request.failure = Failure("The sampling rank has the cause.")
    step.commit(drawn)


def _drafting(step: Step) -> list[DraftState]:
    return [span.request.draft_state for span in step.spans if span.sample_indices]


def _adopt_drafts(step: Step, rows: list[list[int]]) -> None:
    for own, row in zip(_drafting(step), rows, strict=True):
        own.drafts = [token for token in row if token != ops.NO_TOKEN]


class TokenRelay:
    """One rank samples and tells the others, so that no two can go on with different text."""

    def __init__(self, ranks: Ranks) -> None:
        layout, self._peers = ranks.layout, ranks.engine_peers
        self._group = self._peers.group
        self._root = (layout.pp_size - 1) * layout.pcp_size * layout.tp_size
        self.is_sampler = self._group is None or self._group.rank() == self._root
        self._pending: deque[_PendingBroadcast] = deque()

    def share_failures(self, arriving: Sequence[Request]) -> None:
        """Those that only the sampling rank can know of. They change the rows of a step."""
        if arriving:
            failures = self._peers.all_gather_object([each.failure for each in arriving])[
                self._root
            ]
            for request, failure in zip(arriving, failures, strict=True):
                request.failure = failure

    def send_tokens(self, step: Step, tokens: Sequence[int]) -> None:
        if self._group and tokens:
            drawn = zip(step.sample_points, tokens, strict=True)
            self._broadcast(torch.tensor([_FAILED if d.request.failure else t for d, t in drawn]))

    def expect_tokens(self, step: Step) -> None:
        if step.sample_points:
            tokens = torch.empty(len(step.sample_points), dtype=torch.int64)
            self._pending.append(_PendingBroadcast(step, tokens, self._broadcast(tokens), _commit))

    def share_drafts(self, step: Step, most: int) -> None:
        """Those that follow the step. Every rank calls this, after `tell` or `expect`."""
        if self._group and step.sample_points:
            padding = [ops.NO_TOKEN] * most
            drafts = torch.tensor([(own.drafts + padding)[:most] for own in _drafting(step)])
            arrival = self._broadcast(drafts)
            if not self.is_sampler:
                self._pending.append(_PendingBroadcast(step, drafts, arrival, _adopt_drafts))

    def commit_received(self, needed: Container[str]) -> None:
        """Commits the steps that have ended, and waits for those that drew for these requests."""
        while self._pending and (
            self._pending[0].work.is_completed()
            or any(
                draw.request.id in needed
                for each in self._pending
                for draw in each.step.sample_points
            )
        ):
            step, values, arrival, apply = self._pending.popleft()
            arrival.wait()
            apply(step, values.tolist())

    def _broadcast(self, tokens: Tensor) -> Any:
        return distributed.broadcast(tokens, group=self._group, group_src=self._root, async_op=True)
