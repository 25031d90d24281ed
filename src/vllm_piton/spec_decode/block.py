"""Drafters that fill in a block of masks in one pass: `dflash` and `dspark`.

They attend to keys that the target's step has already made from its own states.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.batch.step import HiddenStates, SamplePoint, Span, Step, TokenRun
from vllm_piton.spec_decode.costs import CostModel
from vllm_piton.spec_decode.drafter import Drafter, DraftSampler
from vllm_piton.spec_decode.proposer import DraftCandidate, DraftLengths


class DraftBlockShape(NamedTuple):
    """A block is the request's last token, and then masks."""

    rows: int
    mask: int
    # The row whose logits give the first draft: 0 or 1.
    first: int
    # No block goes beyond this position.
    limit: int


class MarkovHead(NamedTuple):
    """DSpark's correction of a row's logits by the token before it."""

    bias: Callable[[Sequence[int]], Tensor]
    # If it corrects only this many of the likeliest tokens, and rules out the others.
    top: int | None

    def corrected(self, logits: Tensor, before: Sequence[int]) -> Tensor:
        if self.top:
            logits = logits.masked_fill(logits < logits.topk(self.top).values[:, -1:], -torch.inf)
        return logits + self.bias(before)


@dataclass
class BlockProposer:
    network: Drafter
    sample: DraftSampler
    shape: DraftBlockShape
    markov: MarkovHead | None
    _pass: CostModel = field(default_factory=CostModel, init=False)
    _draw: CostModel = field(default_factory=CostModel, init=False)

    def offers(self, step: Step, wanted: DraftLengths) -> list[DraftCandidate]:
        return [DraftCandidate(request, most) for request, most in wanted.items()]

    def round_seconds(self, depth: int, requests: int) -> float:
        return self._draw(requests) + (0 if depth else self._pass(requests))

    def propose(self, step: Step, states: HiddenStates, lengths: DraftLengths) -> None:
        """It computes whole blocks for any length, since it was trained on those."""
        if not self.network.num_passes(bool(lengths), 1):
            return
        began, (size, mask, first, limit) = time.perf_counter(), self.shape
        blocks = Step.from_runs(
            TokenRun(
                r,
                r.num_computed_tokens,
                [r.tokens[-1], *[mask] * (size - 1)][: limit - r.num_computed_tokens],
            )
            for r in sorted(lengths, key=lambda each: -lengths[each])
        )
        self.network.run(blocks, None)
        by_depth = [
            [span for span in blocks.spans if lengths[span.request] > depth]
            for depth in range(max(lengths.values(), default=0))
        ]
        rows = [
            span.first_index + first + at for at, spans in enumerate(by_depth) for span in spans
        ]
        if (logits := self.network.logits(rows)) is None:
            return
        for depth, own in enumerate(logits.split([len(spans) for spans in by_depth])):
            self._draw_next(own, by_depth[depth], depth)
            now = time.perf_counter()
            (self._draw if depth else self._pass).add(len(own), now - began)
            began = now

    def _draw_next(self, logits: Tensor, spans: Sequence[Span], depth: int) -> None:
        draws = [
            SamplePoint(s.request, s.first_index, s.request.draft_state.proposals) for s in spans
        ]
        if self.markov:
            before = [(draw.drafts or draw.request.tokens)[-1] for draw in draws]
            logits = self.markov.corrected(logits, before)
        for draw, token in zip(draws, self.sample(logits, draws), strict=True):
            if token >= 0 and len(draw.drafts) == depth:
                draw.request.draft_state.proposals.append(token)
