"""The draft passes of self-drafting: whether they pay, and where a request's drafts end.

A draft token that wins by a wide margin in the low-bit copy nearly always wins in the exact weights
too. So the acceptance rate is learned for each range of margins, and drafting goes on while the
next pass is expected to give more tokens than its time would give otherwise.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vllm_piton.batch.request import AcceptanceRate, DraftState, Request
from vllm_piton.batch.step import SamplePoint, Step, TokenRun
from vllm_piton.devices.interface.drafting import DraftLoop, StopRule
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.spec_decode.costs import CostModel

# The bounds between the ranges of margins, and each range's acceptance rate before any is observed.
_MARGIN_BOUNDS = 0.125, 0.25, 0.5, 1.0, 2.0
_PRIORS = 0.5, 0.65, 0.8, 0.92, 0.98, 0.995
_PRIOR_OVERALL = 0.85
# The factor by which the counts behind the acceptance rates decay at each step.
_DECAY = 0.995
# Below this expected speedup, a step without draft passes is the safer choice.
_MIN_SPEEDUP = 1.05
# While the passes do not pay, the share of the time spent on testing whether they do again.
_PROBE_SHARE = 0.005
_MAX_PLANNED_PASSES = 6


class DraftPlan(NamedTuple):
    """The gain that a step's draft passes are expected to bring, and `StopRule`'s thresholds."""

    speedup: float
    min_chance: float
    min_total_chance: float


class DraftPasses:
    """Runs `loop`, after `fill_inputs` has written a decode step into the model's buffers.

    `copy_bytes` is the size of the weights that only the loop reads.
    """

    def __init__(
        self,
        loop: DraftLoop,
        fill_inputs: Callable[[Step], None],
        tensors: SamplingTensors,
        copy_bytes: int,
    ) -> None:
        self.copy_bytes = copy_bytes
        self._loop, self._fill_inputs, self._tensors = loop, fill_inputs, tensors
        self._costs = CostModel()
        self._overall, self._by_margin = AcceptanceRate(), [AcceptanceRate() for _ in _PRIORS]
        self._seconds_without_passes = 0.0

    def plan(self, num_reqs: int, num_drafting: int, step_costs: CostModel) -> DraftPlan | None:
        """Plan for `num_drafting` of a step's requests. Return None if passes would not pay."""
        if not num_drafting:
            return None
        acceptance, plain = self._overall.estimate(_PRIOR_OVERALL), step_costs(num_reqs)
        # A pass that has never been timed is taken to cost its share of the bits.
        pass_seconds = self._costs(num_drafting) or 0.4 * plain
        choices, num_tokens = [], float(num_reqs)
        for depth in range(1, _MAX_PLANNED_PASSES + 1):
            num_tokens += num_drafting * acceptance**depth
            verifying = step_costs(num_reqs + depth * num_drafting)
            per_draft = (verifying - plain) / (depth * num_drafting)
            choices.append((num_tokens / (verifying + depth * pass_seconds), per_draft))
        rate, per_draft = max(choices)
        if (speedup := rate * plain / num_reqs) < _MIN_SPEEDUP:
            loss = pass_seconds + choices[0][1] * num_drafting
            is_due = loss < _PROBE_SHARE * self._seconds_without_passes
            return DraftPlan(1, 1, num_reqs) if is_due else None
        chance_per_second = rate / acceptance
        further_pass = pass_seconds + per_draft * num_drafting
        return DraftPlan(speedup, chance_per_second * per_draft, chance_per_second * further_pass)

    def draft(self, max_lengths: Mapping[Request, int], plan: DraftPlan) -> None:
        """Set the drafts of the requests in `max_lengths`, which have one token to compute."""
        began, requests = time.perf_counter(), list(max_lengths)
        runs = (TokenRun(r, r.num_computed_tokens, r.tokens[-1:]) for r in requests)
        self._fill_inputs(Step.from_runs(runs))
        points = [SamplePoint(request, index, ()) for index, request in enumerate(requests)]
        has_penalties = any(request.options.penalties for request in requests)
        acceptance = [x.estimate(prior) for x, prior in zip(self._by_margin, _PRIORS, strict=True)]
        drafts = self._loop.run(
            self._tensors.for_sample(points),
            self._tensors.for_penalize(points) if has_penalties else (),
            StopRule(list(max_lengths.values()), _MARGIN_BOUNDS, acceptance, *plan[1:]),
        )
        for request, pairs in zip(requests, drafts, strict=True):
            request.draft_state.drafts = [token for token, _ in pairs]
            request.draft_state.margin_ranges = [index for _, index in pairs]
        self._costs.add(len(requests), (time.perf_counter() - began) / max(1, *map(len, drafts)))
        self._seconds_without_passes = 0

    def observe(self, results: Sequence[tuple[DraftState, Sequence[int]]], seconds: float) -> None:
        """Update the acceptance rates from each request's draft state and its new tokens."""
        self._seconds_without_passes += seconds
        for rate in self._overall, *self._by_margin:
            rate.decay(_DECAY)
        for state, tokens in results:
            for index, draft, token in zip(state.margin_ranges, state.drafts, tokens, strict=False):
                self._overall.record(draft == token)
                self._by_margin[index].record(draft == token)
