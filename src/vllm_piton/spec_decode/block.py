"""The proposer for DFlash, DFlash2 and DSpark, which draft a block of tokens in one forward pass.

Their drafters attend to K and V that the target's step has already computed from its aux hidden
states (`plugin/spec_decode/aux_hidden_states.py`).
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from vllm_piton.batch.step import HiddenStates, SamplePoint, Span, Step, TokenRun
from vllm_piton.spec_decode.costs import CostModel
from vllm_piton.spec_decode.drafter import Drafter, DraftSampler
from vllm_piton.spec_decode.proposer import DraftCandidate, DraftLengths, within_context


class DraftBlockShape(NamedTuple):
    """The drafter's input for one request: the request's last token, followed by mask tokens."""

    num_tokens: int
    mask_token_id: int
    # The index of the token whose logits give the first draft token: 0 or 1.
    first_draft_index: int


class BlockHead(Protocol):
    """Makes a draft position's logits depend on the token before it, which the block never saw."""

    def apply(
        self, logits: Tensor, outputs: HiddenStates, previous_token_ids: Sequence[int]
    ) -> Tensor:
        """Return new `logits` [num_tokens, vocab_size]. `outputs` are the drafter's for them."""


class MarkovHead(NamedTuple):
    """DSpark's Markov head, which biases each draft position's logits by the preceding token."""

    # Maps token ids to a bias, `[num_tokens, vocab_size]`.
    bias: Callable[[Sequence[int]], Tensor]
    # If set, all but the `top_k` largest logits are masked out before the bias is added.
    top_k: int | None

    def apply(
        self, logits: Tensor, outputs: HiddenStates, previous_token_ids: Sequence[int]
    ) -> Tensor:
        """Return `logits`, `[num_tokens, vocab_size]`, with each one's preceding token's bias."""
        if self.top_k:
            threshold = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < threshold, -torch.inf)
        return logits + self.bias(previous_token_ids)


@dataclass
class BlockProposer:
    """A `Proposer` that runs its drafter once, and then samples the drafts position by position."""

    drafter: Drafter
    sample: DraftSampler
    shape: DraftBlockShape
    # The drafter's context length. It computes no position from here on.
    max_model_len: int
    head: BlockHead | None
    # By number of requests: the forward pass with the first position's sampling, and a later one's.
    _forward_costs: CostModel = field(default_factory=CostModel, init=False)
    _sample_costs: CostModel = field(default_factory=CostModel, init=False)

    def candidates(self, step: Step, max_lengths: DraftLengths) -> list[DraftCandidate]:
        """Return the requests in `max_lengths` whose whole block fits the drafter's context."""
        return [
            DraftCandidate(request, length)
            for request, length in within_context(max_lengths, self.max_model_len).items()
            if request.num_computed_tokens + self.shape.num_tokens <= self.max_model_len
        ]

    def pass_seconds(self, depth: int, num_reqs: int) -> float:
        """Estimate the time of one more draft token each. The first includes the forward pass."""
        return self._sample_costs(num_reqs) + (0 if depth else self._forward_costs(num_reqs))

    def propose(self, step: Step, hidden_states: HiddenStates, lengths: DraftLengths) -> None:
        """Draft `lengths` tokens. Whole blocks are computed, as the drafter was trained on such."""
        if not self.drafter.num_passes(bool(lengths), 1):
            return
        began, (size, mask_id, first_index) = time.perf_counter(), self.shape
        draft_step = Step.from_runs(
            TokenRun(r, r.num_computed_tokens, [r.tokens[-1], *[mask_id] * (size - 1)])
            for r in sorted(lengths, key=lambda request: -lengths[request])
        )
        outputs = self.drafter.run(draft_step, None)
        spans_by_depth = [
            [span for span in draft_step.spans if lengths[span.request] > depth]
            for depth in range(max(lengths.values(), default=0))
        ]
        indices = [
            [span.first_index + first_index + depth for span in spans]
            for depth, spans in enumerate(spans_by_depth)
        ]
        if (all_logits := self.drafter.logits(outputs.select(chain(*indices)))) is None:
            return
        for depth, logits in enumerate(all_logits.split([len(s) for s in spans_by_depth])):
            self._sample_next(logits, outputs.select(indices[depth]), spans_by_depth[depth], depth)
            now = time.perf_counter()
            (self._sample_costs if depth else self._forward_costs).add(len(logits), now - began)
            began = now

    def _sample_next(
        self, logits: Tensor, outputs: HiddenStates, spans: Sequence[Span], depth: int
    ) -> None:
        points = [
            SamplePoint(s.request, s.first_index, s.request.draft_state.proposals) for s in spans
        ]
        if self.head:
            previous_token_ids = [(point.drafts or point.request.tokens)[-1] for point in points]
            logits = self.head.apply(logits, outputs, previous_token_ids)
        for point, token in zip(points, self.sample(logits, points), strict=True):
            if token >= 0 and len(point.drafts) == depth:
                point.request.draft_state.proposals.append(token)
