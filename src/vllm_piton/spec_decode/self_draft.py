"""Self-drafting: the drafts of a step come from lookups in the context, or from the model itself.

They are made when their step begins, so the scheduler has already given them KV cache slots, and no
token waits for the drafts that follow it.
"""

from collections.abc import Mapping, Sequence

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import Step
from vllm_piton.spec_decode.draft_length import DraftLengthPolicy
from vllm_piton.spec_decode.draft_passes import DraftPasses
from vllm_piton.spec_decode.ngram import NgramProposer
from vllm_piton.spec_decode.proposer import DraftCandidate

# The limits of a step with drafts. A CPU is bound by arithmetic well before it has so many tokens.
MAX_NUM_DRAFTS, MAX_NUM_REQS, _MAX_NUM_TOKENS = 15, 16, 64
# Not tuned. Shorter matches would often be chance.
_LOOKUP = NgramProposer(range(3, 9))
# The requests that have had no match take turns, so that about so many are looked up in a step.
_LOOKUPS_PER_STEP = 4


# Draft tokens by their source, and then by whether the exact weights have accepted them.
DraftCounts = dict[str, dict[str, int]]


def new_draft_counts() -> DraftCounts:
    """Return counts of zero. No key is ever added, so another thread may read them."""
    return {source: {"accepted": 0, "rejected": 0} for source in ("lookup", "copy")}


def _goes_on(request: Request) -> bool:
    """With async scheduling, a request is in one more step after its last token."""
    return not request.failure and request.tokens[-1] != request.options.eos_token_id


class SelfDrafter:
    """Fills the draft slots of decode steps. Without `passes`, it drafts only by lookup."""

    def __init__(
        self, max_num_tokens: int, passes: DraftPasses | None, counts: DraftCounts
    ) -> None:
        self._counts = counts
        self._max_num_tokens, self.passes = min(max_num_tokens, _MAX_NUM_TOKENS), passes
        self._lookups, self._num_steps = DraftLengthPolicy(), 0

    def num_slots(self, num_reqs: int) -> int:
        """Return how many draft slots each request should get in a batch of `num_reqs`."""
        if not 0 < num_reqs <= MAX_NUM_REQS:
            return 0
        return max(min(self._max_num_tokens // num_reqs - 1, MAX_NUM_DRAFTS), 0)

    def draft(self, num_reqs: int, slots: Mapping[Request, int]) -> None:
        """Set the drafts of the requests that have `slots`, in a decode step of `num_reqs`."""
        costs, most = self._lookups.costs, self.num_slots(num_reqs)
        # One token fewer, because the step adds a token after the last draft.
        limits = ((r, min(n, most, r.num_remaining_tokens - 1)) for r, n in slots.items())
        max_lengths = {request: n for request, n in limits if n > 0 and _goes_on(request)}
        # A step without drafts must be timed now and then, to know whether they pay.
        if not costs.is_fresh(num_reqs):
            return
        plan = self.passes and self.passes.plan(num_reqs, len(max_lengths), costs)
        candidates = self._look_up(max_lengths)
        lengths = self._lookups.choose_lengths(num_reqs, candidates, _LOOKUP.pass_seconds)
        for request, length in lengths.items():
            num_tokens = 1 + self._lookups.expected_tokens(DraftCandidate(request, length))
            slowdown = costs(num_reqs + length) / costs(num_reqs)
            if not plan or num_tokens / slowdown > plan.speedup:
                request.draft_state.drafts = request.draft_state.proposals[:length]
                del max_lengths[request]
        if self.passes and plan and max_lengths:
            self.passes.draft(max_lengths, plan)

    def observe(self, step: Step, new_tokens: Mapping[str, Sequence[int]], seconds: float) -> None:
        """Learn from a step that took `seconds` without its drafting, and clear its drafts."""
        if not self.num_slots(len(step.spans)):
            return
        results = [(x.request.draft_state, new_tokens.get(x.request.id, ())) for x in step.spans]
        if step.is_decode:
            self._lookups.costs.add(step.num_tokens, seconds)
            self._lookups.observe(results)
            if self.passes:
                self.passes.observe(results, seconds)
        for state, tokens in results:
            if state.drafts and tokens:
                counts = self._counts["copy" if state.margin_ranges else "lookup"]
                counts["accepted"] += len(tokens) - 1
                counts["rejected"] += len(state.drafts) - len(tokens) + 1
            state.has_matched = bool(state.proposals and tokens) and state.proposals[0] == tokens[0]
            state.proposals, state.drafts, state.margin_ranges = [], [], ()

    def _look_up(self, max_lengths: Mapping[Request, int]) -> list[DraftCandidate]:
        self._num_steps += 1
        period = -(-len(max_lengths) // _LOOKUPS_PER_STEP)
        due = {
            request: length
            for index, (request, length) in enumerate(max_lengths.items(), self._num_steps)
            if request.draft_state.has_matched or index % period == 0
        }
        return _LOOKUP.look_up_all(due)
