"""Edits of logits, in place. None costs more than a few passes over its rows."""

from array import array
from collections.abc import Container, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.batch.options import Constraints, ThinkingBudget, TokenValues
from vllm_piton.batch.step import SamplePoint


def apply_grammar_bitmask(logits: torch.Tensor, mask: np.ndarray) -> None:
    """Sets the logits [vocabulary] of other tokens to -inf. Bit i of `mask` allows token i."""
    allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
    # inf or -inf. On a CPU, `masked_fill_` would branch at every token.
    bounds = torch.from_numpy(allowed).to(logits.device).float().sub_(0.5).mul_(torch.inf)
    torch.minimum(logits, bounds, out=logits)


def apply_constraints(
    logits: torch.Tensor, draws: Sequence[SamplePoint], guided: Container[str]
) -> None:
    """Applies each draw's `Constraints` to its row of logits [draws, vocabulary].

    Neighboring rows with the same constraints are edited together. `guided` has the ids of the
    requests with a grammar.
    """

    def kind(draw: SamplePoint) -> tuple[Constraints | None, bool, bool]:
        options = draw.request.options
        return (
            options.constraints,
            draw.num_output_tokens < options.min_tokens,
            draw.request.id in guided,
        )

    stop = 0
    for (constraints, is_short, is_guided), run in groupby(draws, kind):
        alike = list(run)
        start, stop = stop, stop + len(alike)
        if not constraints:
            continue
        rows = logits[start:stop]
        if constraints.bias:
            _add(rows, constraints.bias)
        if constraints.allowed:
            _allow(rows, constraints.allowed)
        if constraints.banned:
            _ban(rows, constraints.banned)
        if constraints.bad_word_ends:
            _ban_word_ends(rows, alike, constraints)
        if constraints.stops and is_short:
            (_ban_unless_alone if is_guided else _ban)(rows, constraints.stops)


def _add(rows: torch.Tensor, bias: TokenValues) -> None:
    if bias.ids is None:
        rows += bias.values.to(rows.device)
    else:
        rows[:, bias.ids.to(rows.device)] += bias.values.to(rows.device)


def _allow(rows: torch.Tensor, allowed: TokenValues) -> None:
    if allowed.ids is None:
        torch.minimum(rows, allowed.values.to(rows.device), out=rows)
    else:
        kept = rows[:, ids := allowed.ids.to(rows.device)]
        rows.fill_(-torch.inf)[:, ids] = kept


def _ban(rows: torch.Tensor, banned: TokenValues) -> None:
    if banned.ids is None:
        torch.minimum(rows, banned.values.to(rows.device), out=rows)
    else:
        rows[:, banned.ids.to(rows.device)] = -torch.inf


def _ban_unless_alone(rows: torch.Tensor, stops: TokenValues) -> None:
    """Leaves a row as it is if it allows only stop tokens, as a finished grammar does."""
    for row in rows.split(1):
        _ban(edited := row.clone(), stops)
        if edited.amax() != -torch.inf:
            row.copy_(edited)


def _ban_word_ends(
    rows: torch.Tensor, draws: Sequence[SamplePoint], constraints: Constraints
) -> None:
    """Bans the tokens that would complete a bad word within the generated text."""
    longest, places, ids = max(constraints.bad_word_ends), array("q"), array("q")
    for row, draw in enumerate(draws):
        tail = draw.history(draw.position - min(longest, draw.num_output_tokens))
        for length, by_prefix in constraints.bad_word_ends.items():
            if ends := by_prefix.get(tail[-length:].tobytes()):
                places += array("q", [row]) * len(ends)
                ids += ends
    if ids:
        where = torch.frombuffer(places + ids, dtype=torch.int64).view(2, -1).to(rows.device)
        rows[where[0], where[1]] = -torch.inf


class ThinkingMarkers(NamedTuple):
    """The token sequences around a model's reasoning."""

    start: Sequence[int]
    natural_end: Sequence[int]
    forced_end: Sequence[int]

    def enforce(self, logits: torch.Tensor, draw: SamplePoint, budget: ThinkingBudget) -> None:
        """Once the reasoning has used its budget, allows only the next token of the forced end."""
        if budget.num_searched_tokens < len(draw.request.tokens):
            budget.start, budget.end = self._last_seen(draw._replace(drafts=()), budget)
            budget.num_searched_tokens = len(draw.request.tokens)
        # Drafts may be rejected, so markers among them are not remembered.
        start, end = self._last_seen(draw, budget) if draw.drafts else (budget.start, budget.end)
        if start <= end or draw.position - start < budget.max_tokens:
            return
        tail = draw.history(max(0, draw.position - len(self.forced_end))).tolist()
        said = max(
            count
            for count in range(len(self.forced_end))
            if tail[len(tail) - count :] == list(self.forced_end[:count])
        )
        logits.fill_(-torch.inf)[self.forced_end[said]] = 0

    def _last_seen(self, draw: SamplePoint, budget: ThinkingBudget) -> tuple[int, int]:
        """The positions after the last start and end markers. Reads only the new tokens."""
        first = max(0, budget.num_searched_tokens - max(len(self.start), len(self.natural_end)))
        tokens = draw.history(first)
        start, end = _last_end(tokens, self.start), _last_end(tokens, self.natural_end)
        return first + start if start else budget.start, first + end if end else budget.end


def _last_end(tokens: "array[int]", marker: Sequence[int]) -> int:
    """The index after the marker's last occurrence, or 0."""
    # Most steps end here. Bytes may also match across the bounds of tokens.
    if array("i", marker).tobytes() not in tokens.tobytes():
        return 0
    ids, count = np.asarray(tokens), len(tokens) - len(marker) + 1
    matches = np.ones(count, bool)
    for offset, token in enumerate(marker):
        matches &= ids[offset : offset + count] == token
    found = np.flatnonzero(matches)
    return int(found[-1]) + len(marker) if len(found) else 0
