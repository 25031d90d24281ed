"""In-place edits of logits before sampling. The host collects each kind for the whole batch.

They are the grammar bitmask of structured output, `logit_bias`, `allowed_token_ids`, `bad_words`,
`min_tokens` and forced tokens. One operator then applies a kind, with at most one pass over a row.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

import numpy as np
import torch

from vllm_piton import ops
from vllm_piton.batch.options import Ban, Biases, Constraints
from vllm_piton.batch.step import SamplePoint
from vllm_piton.sampling.token_lists import to_bitmask

# By request id: the grammar's bitmask at each of the request's sample points.
Grammars = Mapping[str, np.ndarray]


class _Edits:
    """Collects the arguments of `ops.bias_logits` or `ops.restrict_logits`."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits
        self._table_rows = np.full(len(logits), -1, np.int32)
        # By the array's identity, so that requests with equal lists share a row of the table.
        self._table: dict[int, tuple[int, np.ndarray]] = {}
        self._indices: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def edit_row(self, row: int, dense: np.ndarray) -> None:
        self._table_rows[row], _ = self._table.setdefault(id(dense), (len(self._table), dense))

    def edit_tokens(self, row: int, token_ids: np.ndarray, values: np.ndarray | float) -> None:
        self._indices.append(token_ids + row * self._logits.shape[1])
        self._values.append(np.full(len(token_ids), values, np.float32))

    def add(self, row: int, biases: Biases) -> None:
        if biases.ids is None:
            self.edit_row(row, biases.values)
        else:
            self.edit_tokens(row, biases.ids, biases.values)

    def ban(self, row: int, bans: Sequence[Ban]) -> None:
        combined = None
        for ids, bitmask in bans:
            if ids is not None:
                self.edit_tokens(row, ids, -np.inf)
            else:
                combined = bitmask if combined is None else combined & bitmask
        if combined is not None:
            self.edit_row(row, combined)

    def bias(self) -> None:
        self._apply(ops.bias_logits, self._logits.shape[1], np.float32)

    def restrict(self) -> None:
        self._apply(ops.restrict_logits, _num_words(self._logits), np.int32)

    def _apply(self, operator: Callable[..., None], width: int, dtype: type) -> None:
        if self._table or self._indices:
            arrays: tuple[np.ndarray, ...] = (
                self._table_rows,
                np.array([dense for _, dense in self._table.values()], dtype).reshape(-1, width),
                np.concatenate([np.empty(0, np.int64), *self._indices]),
                np.concatenate([np.empty(0, np.float32), *self._values]),
            )
            operator(self._logits, *map(torch.from_numpy, arrays))


def _num_words(logits: torch.Tensor) -> int:
    return -(-logits.shape[1] // 32)


def _grammar_at(point: SamplePoint, grammars: Grammars, logits: torch.Tensor) -> Ban | None:
    if (bitmasks := grammars.get(point.request.id)) is None:
        return None
    return Ban(bitmask=bitmasks[len(point.drafts), : _num_words(logits)])


def apply_grammars(
    logits: torch.Tensor,
    points: Sequence[SamplePoint],
    grammars: Grammars,
    masked_tokens: Sequence[int],
) -> None:
    """Ban `masked_tokens` and what the grammars rule out, in `logits` [len(points), vocab_size]."""
    edits = _Edits(logits)
    always = [Ban(np.array(masked_tokens, np.int64))] if masked_tokens else []
    for row, point in enumerate(points):
        edits.ban(row, [*always, *filter(None, [_grammar_at(point, grammars, logits)])])
    edits.restrict()


def apply_constraints(
    logits: torch.Tensor, points: Sequence[SamplePoint], grammars: Grammars
) -> None:
    """Apply each sample point's `Constraints` to its row of `logits` [len(points), vocab_size]."""
    biases, bans = _Edits(logits), _Edits(logits)
    for row, point in enumerate(points):
        if not (constraints := point.request.options.constraints):
            continue
        if constraints.biases:
            biases.add(row, constraints.biases)
        row_bans = [constraints.ban] if constraints.ban else []
        if constraints.bad_word_ends:
            row_bans += _bad_word_ends(point, constraints)
        if constraints.stops and point.num_output_tokens < point.request.options.min_tokens:
            # A grammar that has ended allows only a stop token, and wins over `min_tokens`.
            grammar = _grammar_at(point, grammars, logits)
            if not grammar or _leaves_a_token([grammar, *row_bans, constraints.stops], logits):
                row_bans.append(constraints.stops)
        if row_bans:
            bans.ban(row, row_bans)
    biases.bias()
    bans.restrict()


def force_tokens(logits: torch.Tensor, token_by_row: Mapping[int, int]) -> None:
    """Leave only one token in each of the given rows of `logits`, with the logit 0."""
    edits, nothing = _Edits(logits), np.zeros(_num_words(logits), np.int32)
    for row, token_id in token_by_row.items():
        edits.edit_row(row, nothing)
        edits.edit_tokens(row, np.array([token_id]), 0)
    edits.restrict()


def _leaves_a_token(bans: Sequence[Ban], logits: torch.Tensor) -> bool:
    is_allowed = np.ones(logits.shape[1], bool)
    for ids in (ban.ids for ban in bans if ban.ids is not None):
        is_allowed[ids] = False
    bitmasks = (ban.bitmask for ban in bans if ban.bitmask is not None)
    return bool(reduce(np.bitwise_and, bitmasks, to_bitmask(is_allowed)).any())


def _bad_word_ends(point: SamplePoint, constraints: Constraints) -> Iterator[Ban]:
    """Yield the tokens that would complete a bad word within the output."""
    max_prefix_len = min(max(constraints.bad_word_ends), point.num_output_tokens)
    tail = point.history(point.position - max_prefix_len)
    for prefix_len, by_prefix in constraints.bad_word_ends.items():
        if ends := by_prefix.get(tail[-prefix_len:].tobytes()):
            yield Ban(np.asarray(ends))
