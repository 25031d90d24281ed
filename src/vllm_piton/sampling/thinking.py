"""`thinking_token_budget`: finds a request's reasoning, and ends it once the budget is spent."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_piton.batch.options import ThinkingBudget
from vllm_piton.batch.step import SamplePoint


class ThinkingMarkers(NamedTuple):
    """The token sequences that open and close a model's reasoning, such as `<think>`."""

    start: Sequence[int]
    # What the model writes when it ends its reasoning by itself.
    natural_end: Sequence[int]
    # What is forced on the model once the thinking budget is spent.
    forced_end: Sequence[int]

    def forced_token(self, point: SamplePoint, budget: ThinkingBudget) -> int | None:
        """Return the next token of `forced_end` if `budget` is spent, and otherwise None.

        Also updates the marker positions that `budget` remembers.
        """
        if budget.num_searched_tokens < len(point.request.tokens):
            budget.start, budget.end = self._last_seen(point._replace(drafts=()), budget)
            budget.num_searched_tokens = len(point.request.tokens)
        # Drafts may be rejected, so markers among them are not remembered.
        start, end = self._last_seen(point, budget) if point.drafts else (budget.start, budget.end)
        if start <= end or point.position - start < budget.max_tokens:
            return None
        tail = point.history(max(0, point.position - len(self.forced_end))).tolist()
        num_forced = max(
            count
            for count in range(len(self.forced_end))
            if tail[len(tail) - count :] == list(self.forced_end[:count])
        )
        return self.forced_end[num_forced]

    def _last_seen(self, point: SamplePoint, budget: ThinkingBudget) -> tuple[int, int]:
        """Return the positions after the last start and end markers. Reads only new tokens."""
        first = max(0, budget.num_searched_tokens - max(len(self.start), len(self.natural_end)))
        tokens = point.history(first)
        start, end = _after_last(tokens, self.start), _after_last(tokens, self.natural_end)
        return first + start if start else budget.start, first + end if end else budget.end


def _after_last(tokens: "array[int]", marker: Sequence[int]) -> int:
    """Return the index after the last occurrence of `marker` in `tokens`, or 0."""
    # Most steps return here. A byte match proves nothing, since it may straddle tokens.
    if array("i", marker).tobytes() not in tokens.tobytes():
        return 0
    ids, count = np.asarray(tokens), len(tokens) - len(marker) + 1
    matches = np.ones(count, bool)
    for offset, token in enumerate(marker):
        matches &= ids[offset : offset + count] == token
    starts = np.flatnonzero(matches)
    return int(starts[-1]) + len(marker) if len(starts) else 0
