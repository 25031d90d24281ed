"""Drafters that make one token a pass: `draft_model`, `eagle`, `eagle3` and `mtp`."""

import time
from dataclasses import dataclass, field

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import HiddenStates, SamplePoint, Step, TokenRun
from vllm_piton.parallel.peers import Peers
from vllm_piton.spec_decode.backlog import DraftBacklog
from vllm_piton.spec_decode.costs import CostModel
from vllm_piton.spec_decode.drafter import Drafter, DraftSampler
from vllm_piton.spec_decode.proposer import DraftCandidate, DraftLengths


@dataclass
class AutoregressiveProposer:
    network: Drafter
    sample: DraftSampler
    crew: Peers
    most: int
    costs: CostModel = field(default_factory=CostModel, init=False)

    def round_seconds(self, depth: int, requests: int) -> float:
        return self.costs(requests)

    def _draft(
        self, runs: list[TokenRun], given: HiddenStates | None, lengths: DraftLengths
    ) -> None:
        """The first round also brings the drafter's cache up to date."""
        for _ in range(
            self.network.num_passes(max(lengths.values(), default=bool(runs)), self.most)
        ):
            began, step = time.perf_counter(), Step.from_runs(runs)
            states = self.network.run(step, given)
            spans = [span for span in step.spans if span.request in lengths]
            rows = [span.first_index + len(span.tokens) - 1 for span in spans]
            draws = [
                SamplePoint(span.request, row, span.request.draft_state.proposals)
                for span, row in zip(spans, rows, strict=True)
            ]
            logits = self.network.logits(rows)
            tokens = self.crew.broadcast(
                [0] * len(rows) if logits is None else self.sample(logits, draws)
            )
            if tokens:
                self.costs.add(step.num_tokens, time.perf_counter() - began)

            runs, continued = [], []
            for span, row, token in zip(spans, rows, tokens, strict=True):
                guesses = span.request.draft_state.proposals
                guesses += [token] * (token >= 0)
                if token >= 0 and len(guesses) < lengths[span.request]:
                    runs.append(TokenRun(span.request, span.positions.stop, [token]))
                    continued.append(row)
            given = given and states.select(continued)


class EagleProposer(AutoregressiveProposer):
    """Its row at a position takes the target's state there, and the token after it.

    The states are gone after their step, so it reads every step, whether it drafts or not.
    """

    def offers(self, step: Step, wanted: DraftLengths) -> list[DraftCandidate]:
        return [DraftCandidate(request, most) for request, most in wanted.items()]

    def propose(self, step: Step, states: HiddenStates, lengths: DraftLengths) -> None:
        runs, rows = [], list[int]()
        for request, first_row, first, _, _ in step.spans:
            if following := request.tokens[first + 1 : request.num_computed_tokens + 1]:
                runs.append(TokenRun(request, first, following))
                rows += range(first_row, first_row + len(following))
        self._draft(runs, states.select(rows), lengths)


@dataclass
class DraftModelProposer(AutoregressiveProposer):
    """A language model of its own. With a backlog, it runs only for the requests that draft."""

    capacity: int
    backlog: DraftBacklog | None

    def offers(self, step: Step, wanted: DraftLengths) -> list[DraftCandidate]:
        self._note(step)
        return [
            DraftCandidate(each, most, self._catching_up(each)) for each, most in wanted.items()
        ]

    def propose(self, step: Step, states: HiddenStates, lengths: DraftLengths) -> None:
        self._note(step)
        served = list(lengths) if self.backlog else [span.request for span in step.spans]
        runs, ready, room = [], {}, self.capacity
        for request in sorted(
            served, key=lambda each: each.num_computed_tokens - each.draft_state.num_computed_tokens
        ):
            own, end = request.draft_state, request.num_computed_tokens + (request in lengths)
            start = self.backlog.first_lacking(request) if self.backlog else own.num_computed_tokens
            if not (tokens := request.tokens[start : min(end, start + room)]):
                continue
            runs.append(TokenRun(request, start, tokens))
            own.num_computed_tokens, room = start + len(tokens), room - len(tokens)
            if self.backlog:
                self.backlog.remove(request, range(start, own.num_computed_tokens))
            if request in lengths and own.num_computed_tokens == end:
                ready[request] = lengths[request]
        self._draft(runs, None, ready)
        for request in ready:
            request.draft_state.num_computed_tokens += len(request.draft_state.proposals[:-1])

    def _note(self, step: Step) -> None:
        """The keys of rejected drafts count no more, and the step's own are yet to be made."""
        for span in step.spans:
            request, own = span.request, span.request.draft_state
            own.num_computed_tokens = min(own.num_computed_tokens, request.num_computed_tokens)
            if self.backlog:
                self.backlog.add(span)
                own.num_computed_tokens = self.backlog.first_lacking(request)
            else:
                own.num_computed_tokens = max(own.num_computed_tokens, span.first_position)

    def _catching_up(self, request: Request) -> float:
        """The seconds that it adds to a round."""
        passes, rest = divmod(
            len(request.tokens) - request.draft_state.num_computed_tokens, self.capacity
        )
        return max(0, passes * self.costs(self.capacity) + self.costs(rest) - self.costs(1))
