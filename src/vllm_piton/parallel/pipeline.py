"""Pipeline parallelism (PP): hidden states go to the next stage, sampled tokens to all ranks."""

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

# Sent in place of a token ID when the request failed during sampling.
_FAILED = -2


class PipelineLink:
    """Point-to-point sends and receives with the matching ranks of the adjacent PP stages."""

    def __init__(self, pp_group: Group) -> None:
        self._pp_group = pp_group
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def open(self, device: torch.device) -> None:
        """Send a probe down the pipeline. Call this before the KV cache is sized.

        A connection may allocate its buffers on first use.
        """
        probe = torch.zeros(1, device=device)
        if self._pp_group.rank:
            self.receive(probe)
        if self._pp_group.rank < self._pp_group.size - 1:
            self.send(probe)
            self._sending.pop()[0].wait()

    def receive(self, into: Tensor) -> None:
        """Receive the previous stage's hidden states into `into`, blocking until they arrive."""
        group = ops.process_group(self._pp_group.name)
        distributed.recv(into, group=group, group_src=self._pp_group.rank - 1)

    def send(self, hidden_states: Tensor) -> None:
        """Send a copy to the next stage without blocking, so this stage can start the next step."""
        if len(self._sending) == self._pp_group.size:
            self._sending.popleft()[0].wait()
        group, buffer = ops.process_group(self._pp_group.name), hidden_states.clone()
        work = distributed.isend(buffer, group=group, group_dst=self._pp_group.rank + 1)
        self._sending.append((work, buffer))


class _PendingBroadcast(NamedTuple):
    step: Step
    values: Tensor
    work: Any
    apply: Callable[[Step, Any], None]


def _commit(step: Step, token_ids: list[int]) -> None:
    for sample, token in zip(step.sample_points, token_ids, strict=True):
        if token == _FAILED:
            sample.request.failure = Failure(
                "The request failed on the sampling rank, which has the cause."
            )
    step.commit(token_ids)


def _draft_states(step: Step) -> list[DraftState]:
    return [span.request.draft_state for span in step.spans if span.sample_indices]


def _adopt_drafts(step: Step, padded_drafts: list[list[int]]) -> None:
    for state, drafts in zip(_draft_states(step), padded_drafts, strict=True):
        state.drafts = [token for token in drafts if token != ops.NO_TOKEN]


class TokenRelay:
    """Broadcasts sampled tokens and drafts from one rank, so an engine's ranks cannot diverge.

    The sampling rank is the first rank of the last PP stage.
    """

    def __init__(self, ranks: Ranks) -> None:
        layout, self._peers = ranks.layout, ranks.engine_peers
        self._group = self._peers.group
        self._root = (layout.pp_size - 1) * layout.pcp_size * layout.tp_size
        self.is_sampler = self._group is None or self._group.rank() == self._root
        self._pending: deque[_PendingBroadcast] = deque()

    def share_failures(self, new_requests: Sequence[Request]) -> None:
        """Copy the sampling rank's failures of newly added requests to all ranks.

        Only that rank can detect them, and a failed request changes which tokens a step has.
        """
        if new_requests:
            local_failures = [request.failure for request in new_requests]
            failures = self._peers.all_gather_object(local_failures)[self._root]
            for request, failure in zip(new_requests, failures, strict=True):
                request.failure = failure

    def send_tokens(self, step: Step, tokens: Sequence[int]) -> None:
        """On the sampling rank, start broadcasting the step's sampled `tokens`."""
        if self._group and tokens:
            sampled = zip(step.sample_points, tokens, strict=True)
            self._broadcast(
                torch.tensor(
                    [_FAILED if sample.request.failure else token for sample, token in sampled]
                )
            )

    def expect_tokens(self, step: Step) -> None:
        """On the other ranks, start receiving the step's sampled tokens, without blocking."""
        if step.sample_points:
            tokens = torch.empty(len(step.sample_points), dtype=torch.int64)
            self._pending.append(_PendingBroadcast(step, tokens, self._broadcast(tokens), _commit))

    def share_drafts(self, step: Step, max_drafts: int) -> None:
        """Broadcast the draft tokens proposed after `step`, padded to `max_drafts` per request.

        Every rank calls this, after `send_tokens` or `expect_tokens`.
        """
        if self._group and step.sample_points:
            padding = [ops.NO_TOKEN] * max_drafts
            drafts = torch.tensor(
                [(state.drafts + padding)[:max_drafts] for state in _draft_states(step)]
            )
            work = self._broadcast(drafts)
            if not self.is_sampler:
                self._pending.append(_PendingBroadcast(step, drafts, work, _adopt_drafts))

    def commit_received(self, needed: Container[str]) -> None:
        """Commit the steps whose tokens have arrived, in order.

        Blocks until no pending step samples for a request whose ID is in `needed`.
        """
        while self._pending and (
            self._pending[0].work.is_completed()
            or any(
                sample.request.id in needed
                for pending in self._pending
                for sample in pending.step.sample_points
            )
        ):
            step, values, work, apply = self._pending.popleft()
            work.wait()
            apply(step, values.tolist())

    def _broadcast(self, tokens: Tensor) -> Any:
        return distributed.broadcast(tokens, group=self._group, group_src=self._root, async_op=True)
