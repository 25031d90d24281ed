"""Drafters that make one token a pass: `draft_model`, `eagle`, `eagle3` and `mtp`."""

import time
from dataclasses import dataclass, field

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import Draw, Run, States, Step
from vllm_piton.parallel.peers import Peers
from vllm_piton.spec_decode.backlog import Backlog
from vllm_piton.spec_decode.costs import Costs
from vllm_piton.spec_decode.drafter import Guess, Network
from vllm_piton.spec_decode.proposer import Lengths, Offer


@dataclass
class Chain:
    network: Network
    guess: Guess
    crew: Peers
    most: int
    costs: Costs = field(default_factory=Costs, init=False)

    def round_seconds(self, depth: int, requests: int) -> float:
        return self.costs(requests)

    def _draft(self, runs: list[Run], given: States | None, lengths: Lengths) -> None:
        """The first round also brings the drafter's cache up to date."""
        for _ in range(self.network.rounds(max(lengths.values(), default=bool(runs)), self.most)):
            began, step = time.perf_counter(), Step.of(runs)
            states = self.network.run(step, given)
            spans = [span for span in step.spans if span.request in lengths]
            rows = [span.first_row + len(span.tokens) - 1 for span in spans]
            draws = [
                Draw(span.request, row, span.request.drafting.guesses)
                for span, row in zip(spans, rows, strict=True)
            ]
            logits = self.network.logits(rows)
            tokens = self.crew.told(
                [0] * len(rows) if logits is None else self.guess(logits, draws)
            )
            if tokens:
                self.costs.add(step.rows, time.perf_counter() - began)

            runs, continued = [], []
            for span, row, token in zip(spans, rows, tokens, strict=True):
                guesses = span.request.drafting.guesses
                guesses += [token] * (token >= 0)
                if token >= 0 and len(guesses) < lengths[span.request]:
                    runs.append(Run(span.request, span.positions.stop, [token]))
                    continued.append(row)
            given = given and states.of(continued)


class FromStates(Chain):
    """Its row at a position takes the target's state there, and the token after it.

    The states are gone after their step, so it reads every step, whether it drafts or not.
    """

    def offers(self, step: Step, wanted: Lengths) -> list[Offer]:
        return [Offer(request, most) for request, most in wanted.items()]

    def propose(self, step: Step, states: States, lengths: Lengths) -> None:
        runs, rows = [], list[int]()
        for request, first_row, first, _, _ in step.spans:
            if following := request.tokens[first + 1 : request.computed + 1]:
                runs.append(Run(request, first, following))
                rows += range(first_row, first_row + len(following))
        self._draft(runs, states.of(rows), lengths)


@dataclass
class FromTokens(Chain):
    """A language model of its own. With a backlog, it runs only for the requests that draft."""

    capacity: int
    backlog: Backlog | None

    def offers(self, step: Step, wanted: Lengths) -> list[Offer]:
        self._note(step)
        return [Offer(each, most, self._catching_up(each)) for each, most in wanted.items()]

    def propose(self, step: Step, states: States, lengths: Lengths) -> None:
        self._note(step)
        served = list(lengths) if self.backlog else [span.request for span in step.spans]
        runs, ready, room = [], {}, self.capacity
        for request in sorted(served, key=lambda each: each.computed - each.drafting.computed):
            own, end = request.drafting, request.computed + (request in lengths)
            start = self.backlog.first_lacking(request) if self.backlog else own.computed
            if not (tokens := request.tokens[start : min(end, start + room)]):
                continue
            runs.append(Run(request, start, tokens))
            own.computed, room = start + len(tokens), room - len(tokens)
            if self.backlog:
                self.backlog.remove(request, range(start, own.computed))
            if request in lengths and own.computed == end:
                ready[request] = lengths[request]
        self._draft(runs, None, ready)
        for request in ready:
            request.drafting.computed += len(request.drafting.guesses[:-1])

    def _note(self, step: Step) -> None:
        """The keys of rejected drafts count no more, and the step's own are yet to be made."""
        for span in step.spans:
            request, own = span.request, span.request.drafting
            own.computed = min(own.computed, request.computed)
            if self.backlog:
                self.backlog.add(span)
                own.computed = self.backlog.first_lacking(request)
            else:
                own.computed = max(own.computed, span.first_position)

    def _catching_up(self, request: Request) -> float:
        """The seconds that it adds to a round."""
        passes, rest = divmod(len(request.tokens) - request.drafting.computed, self.capacity)
        return max(0, passes * self.costs(self.capacity) + self.costs(rest) - self.costs(1))
