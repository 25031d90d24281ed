"""In-place edits of logits before sampling. None costs more than a few passes over the logits.

They are the grammar bitmask of structured output, `logit_bias`, `allowed_token_ids`, `bad_words`,
`min_tokens` and `thinking_token_budget`.
"""

from array import array
from collections.abc import Container, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.batch.options import Constraints, ThinkingBudget, TokenValues
from vllm_piton.batch.step import SamplePoint


def apply_grammar_bitmask(logits: torch.Tensor, bitmask: np.ndarray) -> None:
    """Set `logits` [vocab_size] to -inf for each token i whose bit i in `bitmask` is clear."""
    allowed = np.unpackbits(bitmask.view(np.uint8), count=len(logits), bitorder="little")
    # inf or -inf. On a CPU, `masked_fill_` would branch at every token.
    bounds = torch.from_numpy(allowed).to(logits.device).float().sub_(0.5).mul_(torch.inf)
    torch.minimum(logits, bounds, out=logits)


def apply_constraints(
    logits: torch.Tensor, points: Sequence[SamplePoint], ids_with_grammar: Container[str]
) -> None:
    """Apply each sample point's `Constraints` to its row of `logits` [len(points), vocab_size].

    Neighboring rows with the same constraints are edited together. `ids_with_grammar` has the ids
    of the requests that use structured output.
    """

    def key(point: SamplePoint) -> tuple[Constraints | None, bool, bool]:
        options = point.request.options
        return (
            options.constraints,
            point.num_output_tokens < options.min_tokens,
            point.request.id in ids_with_grammar,
        )

    stop = 0
    for (constraints, is_below_min_tokens, has_grammar), group in groupby(points, key):
        group_points = list(group)
        start, stop = stop, stop + len(group_points)
        if not constraints:
            continue
        rows = logits[start:stop]
        if constraints.bias:
            _add_bias(rows, constraints.bias)
        if constraints.allowed:
            _allow_only(rows, constraints.allowed)
        if constraints.banned:
            _ban(rows, constraints.banned)
        if constraints.bad_word_ends:
            _ban_bad_word_ends(rows, group_points, constraints)
        if constraints.stops and is_below_min_tokens:
            (_ban_unless_nothing_is_left if has_grammar else _ban)(rows, constraints.stops)


def _add_bias(logits: torch.Tensor, bias: TokenValues) -> None:
    if bias.ids is None:
        logits += bias.values.to(logits.device)
    else:
        logits[:, bias.ids.to(logits.device)] += bias.values.to(logits.device)


def _allow_only(logits: torch.Tensor, allowed: TokenValues) -> None:
    if allowed.ids is None:
        torch.minimum(logits, allowed.values.to(logits.device), out=logits)
    else:
        allowed_logits = logits[:, ids := allowed.ids.to(logits.device)]
        logits.fill_(-torch.inf)[:, ids] = allowed_logits


def _ban(logits: torch.Tensor, banned: TokenValues) -> None:
    if banned.ids is None:
        torch.minimum(logits, banned.values.to(logits.device), out=logits)
    else:
        logits[:, banned.ids.to(logits.device)] = -torch.inf


def _ban_unless_nothing_is_left(logits: torch.Tensor, stops: TokenValues) -> None:
    """Ban the stop tokens, except in a row that allows nothing else, as a finished grammar does."""
    for row in logits.split(1):
        _ban(edited := row.clone(), stops)
        if edited.amax() != -torch.inf:
            row.copy_(edited)


def _ban_bad_word_ends(
    logits: torch.Tensor, points: Sequence[SamplePoint], constraints: Constraints
) -> None:
    """Ban the tokens that would complete a bad word within the output."""
    max_prefix_len, rows, ids = max(constraints.bad_word_ends), array("q"), array("q")
    for row, point in enumerate(points):
        tail = point.history(point.position - min(max_prefix_len, point.num_output_tokens))
        for prefix_len, by_prefix in constraints.bad_word_ends.items():
            if ends := by_prefix.get(tail[-prefix_len:].tobytes()):
                rows += array("q", [row]) * len(ends)
                ids += ends
    if ids:
        indices = torch.frombuffer(rows + ids, dtype=torch.int64).view(2, -1).to(logits.device)
        logits[indices[0], indices[1]] = -torch.inf


class ThinkingMarkers(NamedTuple):
    """The token sequences that open and close a model's reasoning, such as `<think>`."""

    start: Sequence[int]
    # What the model writes when it ends its reasoning by itself.
    natural_end: Sequence[int]
    # What is forced on the model once the thinking budget is spent.
    forced_end: Sequence[int]

    def enforce(self, logits: torch.Tensor, point: SamplePoint, budget: ThinkingBudget) -> None:
        """If `budget` is spent, leave only the next token of `forced_end` in `logits` [vocab_size].

        Also updates the marker positions that `budget` remembers.
        """
        if budget.num_searched_tokens < len(point.request.tokens):
            budget.start, budget.end = self._last_seen(point._replace(drafts=()), budget)
            budget.num_searched_tokens = len(point.request.tokens)
        # Drafts may be rejected, so markers among them are not remembered.
        start, end = self._last_seen(point, budget) if point.drafts else (budget.start, budget.end)
        if start <= end or point.position - start < budget.max_tokens:
            return
        tail = point.history(max(0, point.position - len(self.forced_end))).tolist()
        num_forced = max(
            count
            for count in range(len(self.forced_end))
            if tail[len(tail) - count :] == list(self.forced_end[:count])
        )
        logits.fill_(-torch.inf)[self.forced_end[num_forced]] = 0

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
