"""What passes along an engine's ranks in a step: activations forwards, and the tokens back."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from vllm_piton import ops
from vllm_piton.batch.request import Drafting, Failure, Request
from vllm_piton.batch.step import Step
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.ranks import Ranks

# In the place of a token.
_FAILED = -2


class Pipe:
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


class _Awaited(NamedTuple):
    step: Step
    values: Tensor
    arrival: Any
    apply: Callable[[Step, Any], None]


def _commit(step: Step, drawn: list[int]) -> None:
    for draw, token in zip(step.draws, drawn, strict=True):
        if token == _FAILED:
            draw.request.failure = Failure("The sampling rank has the cause.")
    step.commit(drawn)


def _drafting(step: Step) -> list[Drafting]:
    return [span.request.drafting for span in step.spans if span.draws]


def _adopt_drafts(step: Step, rows: list[list[int]]) -> None:
    for own, row in zip(_drafting(step), rows, strict=True):
        own.drafts = [token for token in row if token != ops.NO_TOKEN]


class TokenRelay:
    """One rank samples and tells the others, so that no two can go on with different text."""

    def __init__(self, ranks: Ranks) -> None:
        layout, self._peers = ranks.layout, ranks.engine_peers
        self._group = self._peers.group
        self._root = (layout.pipeline - 1) * layout.context * layout.tensor
        self.samples = self._group is None or self._group.rank() == self._root
        self._awaited: deque[_Awaited] = deque()

    def share_failures(self, arriving: Sequence[Request]) -> None:
        """Those that only the sampling rank can know of. They change the rows of a step."""
        if arriving:
            failures = self._peers.gathered([each.failure for each in arriving])[self._root]
            for request, failure in zip(arriving, failures, strict=True):
                request.failure = failure

    def tell(self, step: Step, tokens: Sequence[int]) -> None:
        if self._group and tokens:
            drawn = zip(step.draws, tokens, strict=True)
            self._pass(torch.tensor([_FAILED if d.request.failure else t for d, t in drawn]))

    def expect(self, step: Step) -> None:
        if step.draws:
            tokens = torch.empty(len(step.draws), dtype=torch.int64)
            self._awaited.append(_Awaited(step, tokens, self._pass(tokens), _commit))

    def share_drafts(self, step: Step, most: int) -> None:
        """Those that follow the step. Every rank calls this, after `tell` or `expect`."""
        if self._group and step.draws:
            padding = [ops.NO_TOKEN] * most
            drafts = torch.tensor([(own.drafts + padding)[:most] for own in _drafting(step)])
            arrival = self._pass(drafts)
            if not self.samples:
                self._awaited.append(_Awaited(step, drafts, arrival, _adopt_drafts))

    def settle(self, needed: Container[str]) -> None:
        """Commits the steps that have ended, and waits for those that drew for these requests."""
        while self._awaited and (
            self._awaited[0].arrival.is_completed()
            or any(draw.request.id in needed for each in self._awaited for draw in each.step.draws)
        ):
            step, values, arrival, apply = self._awaited.popleft()
            arrival.wait()
            apply(step, values.tolist())

    def _pass(self, tokens: Tensor) -> Any:
        return distributed.broadcast(tokens, group=self._group, group_src=self._root, async_op=True)
