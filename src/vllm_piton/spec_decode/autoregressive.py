"""The proposers that draft one token per forward pass: EAGLE, EAGLE-3, MTP and a draft model."""

import time
from dataclasses import dataclass, field

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import HiddenStates, SamplePoint, Step, TokenRun
from vllm_piton.parallel.peers import Peers
from vllm_piton.spec_decode.backlog import DraftBacklog
from vllm_piton.spec_decode.costs import CostModel
from vllm_piton.spec_decode.drafter import Drafter, DraftSampler
from vllm_piton.spec_decode.proposer import DraftCandidate, DraftLengths, within_context


@dataclass
class AutoregressiveProposer:
    """The base of the proposers that feed each draft token back into their drafter."""

    drafter: Drafter
    sample: DraftSampler
    # The ranks that run the drafter. The first samples, and broadcasts each draft token.
    peers: Peers
    max_num_drafts: int
    # The drafter's context length. It computes no position from here on.
    max_model_len: int
    costs: CostModel = field(default_factory=CostModel, init=False)

    def pass_seconds(self, depth: int, num_reqs: int) -> float:
        """Estimate the time of one drafter pass with a token for each of `num_reqs` requests."""
        return self.costs(num_reqs)

    def _draft(
        self, runs: list[TokenRun], inputs: HiddenStates | None, lengths: DraftLengths
    ) -> None:
        """Run the passes. The first computes `runs`, which update the drafter's KV cache."""
        num_needed = max(lengths.values(), default=bool(runs))
        for _ in range(self.drafter.num_passes(num_needed, self.max_num_drafts)):
            began, step = time.perf_counter(), Step.from_runs(runs)
            outputs = self.drafter.run(step, inputs)
            spans = [span for span in step.spans if span.request in lengths]
            indices = [span.first_index + len(span.tokens) - 1 for span in spans]
            points = [
                SamplePoint(span.request, index, span.request.draft_state.proposals)
                for span, index in zip(spans, indices, strict=True)
            ]
            logits = self.drafter.logits(outputs.select(indices))
            tokens = self.peers.broadcast(
                [0] * len(indices) if logits is None else self.sample(logits, points)
            )
            if tokens:
                self.costs.add(step.num_tokens, time.perf_counter() - began)

            runs, next_indices = [], []
            for span, index, token in zip(spans, indices, tokens, strict=True):
                proposals = span.request.draft_state.proposals
                proposals += [token] * (token >= 0)
                if token >= 0 and len(proposals) < lengths[span.request]:
                    runs.append(TokenRun(span.request, span.positions.stop, [token]))
                    next_indices.append(index)
            inputs = inputs and outputs.select(next_indices)


class EagleProposer(AutoregressiveProposer):
    """The `Proposer` for EAGLE, EAGLE-3 and MTP.

    The drafter's input at a position is the target's hidden state there and the next token. Hidden
    states do not outlive their step, so the drafter runs after every step, even without drafts.
    """

    def candidates(self, step: Step, max_lengths: DraftLengths) -> list[DraftCandidate]:
        """Return the requests in `max_lengths` that the drafter's context has room for."""
        lengths = within_context(max_lengths, self.max_model_len)
        return [DraftCandidate(request, length) for request, length in lengths.items()]

    def propose(self, step: Step, hidden_states: HiddenStates, lengths: DraftLengths) -> None:
        """Run the drafter on the step's accepted tokens, and then draft `lengths` tokens."""
        runs, indices = [], list[int]()
        for request, first_index, start, _, _ in step.spans:
            # A request that is too long to draft may still share its prefix with one that is not.
            end = min(request.num_computed_tokens, self.max_model_len)
            if next_tokens := request.tokens[start + 1 : end + 1]:
                runs.append(TokenRun(request, start, next_tokens))
                indices += range(first_index, first_index + len(next_tokens))
        self._draft(runs, hidden_states.select(indices), lengths)


@dataclass
class DraftModelProposer(AutoregressiveProposer):
    """The `Proposer` for `draft_model`: a separate language model that reads only token ids.

    With a backlog, the draft model runs only for the requests that draft. Otherwise, for all.
    """

    # The limit of one pass of the draft model.
    max_num_tokens: int
    backlog: DraftBacklog | None

    def candidates(self, step: Step, max_lengths: DraftLengths) -> list[DraftCandidate]:
        """Return the requests that the drafter's context has room for, with their catch-up time."""
        self._track_step(step)
        lengths = within_context(max_lengths, self.max_model_len)
        return [DraftCandidate(r, n, self._catch_up_seconds(r)) for r, n in lengths.items()]

    def propose(self, step: Step, hidden_states: HiddenStates, lengths: DraftLengths) -> None:
        """Catch up by at most one pass, and draft for the requests that are then up to date."""
        self._track_step(step)
        requests = list(lengths) if self.backlog else [span.request for span in step.spans]
        runs, ready, budget = [], {}, self.max_num_tokens
        for request in sorted(
            requests, key=lambda r: r.num_computed_tokens - r.draft_state.num_computed_tokens
        ):
            state, end = request.draft_state, request.num_computed_tokens + (request in lengths)
            start = (
                self.backlog.first_missing(request) if self.backlog else state.num_computed_tokens
            )
            if not (tokens := request.tokens[start : min(end, start + budget, self.max_model_len)]):
                continue
            runs.append(TokenRun(request, start, tokens))
            state.num_computed_tokens, budget = start + len(tokens), budget - len(tokens)
            if self.backlog:
                self.backlog.remove(request, range(start, state.num_computed_tokens))
            if request in lengths and state.num_computed_tokens == end:
                ready[request] = lengths[request]
        self._draft(runs, None, ready)
        for request in ready:
            request.draft_state.num_computed_tokens += len(request.draft_state.proposals[:-1])

    def _track_step(self, step: Step) -> None:
        """Roll back the KV cache of rejected drafts, and note the step's tokens as still to do."""
        for span in step.spans:
            request, state = span.request, span.request.draft_state
            state.num_computed_tokens = min(state.num_computed_tokens, request.num_computed_tokens)
            if self.backlog:
                self.backlog.add(span)
                state.num_computed_tokens = self.backlog.first_missing(request)
            else:
                state.num_computed_tokens = max(state.num_computed_tokens, span.first_position)

    def _catch_up_seconds(self, request: Request) -> float:
        """Estimate the time, beyond a pass of one token, to compute a request's missing tokens."""
        num_missing = len(request.tokens) - request.draft_state.num_computed_tokens
        passes, rest = divmod(num_missing, self.max_num_tokens)
        return max(0, passes * self.costs(self.max_num_tokens) + self.costs(rest) - self.costs(1))
