"""Compiles a request's `logit_bias`, `allowed_token_ids`, `bad_words` and stop tokens.

That happens once, when the request is admitted. `constraints.py` applies the result at each step.
"""

from array import array
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from vllm_piton.batch.options import Ban, Biases, Constraints

# A list with at least 1/32 of the vocabulary is stored dense: a vectorized pass over all logits is
# then faster than indexing. So a list takes at most 4 bytes per token of the vocabulary, and at
# most 128 bytes per listed token.
_DENSE_RATIO = 32


def to_bitmask(is_allowed: np.ndarray) -> np.ndarray:
    """Pack a flag for each token into the int32 words that `ops.restrict_logits` takes."""
    padded = np.pad(is_allowed, (0, -len(is_allowed) % 32))
    return np.packbits(padded, bitorder="little").view(np.int32)


class TokenLists(NamedTuple):
    """The token lists as a request gives them: of any length, and with duplicates."""

    bias: Mapping[int, float]
    allowed: Sequence[int]
    bad_words: Sequence[Sequence[int]]
    stops: Collection[int]


class ConstraintCompiler:
    """Turns `TokenLists` into `Constraints`, dropping the ids that are outside the vocabulary."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._last: tuple[TokenLists, Constraints] | None = None

    def compile(self, lists: TokenLists) -> Constraints | None:
        """Return the compiled `lists`, or None if all are empty.

        Consecutive calls with equal lists, as for a request's `n` children, return the same object.
        """
        if not any(lists):
            return None
        if not self._last or self._last[0] != lists:
            # Copies, since a caller may change its lists for its next request.
            self._last = TokenLists._make(map(copy, lists)), self._compile(lists)
        return self._last[1]

    def _compile(self, lists: TokenLists) -> Constraints:
        words = [word for word in lists.bad_words if word and self._in_vocab(word)[1].all()]
        bad_word_ends: dict[int, dict[bytes, array[int]]] = {}
        for *prefix, last in {tuple(word) for word in words if len(word) > 1}:
            by_prefix = bad_word_ends.setdefault(len(prefix), {})
            by_prefix.setdefault(array("i", prefix).tobytes(), array("q")).append(last)
        biases = self._table(lists.bias, np.fromiter(lists.bias.values(), np.float64), np.float32)
        is_banned = self._table([word[0] for word in words if len(word) == 1]) | (biases == -np.inf)
        if lists.allowed:
            is_banned |= ~self._table(lists.allowed)
        return Constraints(
            _biases(biases), _ban(is_banned), _ban(self._table(lists.stops)), bad_word_ends
        )

    def _in_vocab(self, tokens: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return `tokens` as an array, and whether each is in the vocabulary."""
        ids = np.fromiter(tokens, np.int64, len(tokens))
        return ids, (ids >= 0) & (ids < self._vocab_size)

    def _table(
        self, tokens: Collection[int], values: np.ndarray | bool = True, dtype: type = bool
    ) -> np.ndarray:
        """Return [vocab_size], with `values` for `tokens` and zeros for all other tokens."""
        ids, in_vocab = self._in_vocab(tokens)
        table: np.ndarray = np.zeros(self._vocab_size, dtype)
        with np.errstate(over="ignore"):
            table[ids[in_vocab]] = np.broadcast_to(values, ids.shape)[in_vocab]
        return table


def _sparse_ids(table: np.ndarray) -> np.ndarray | None:
    """Return the ids of the entries that are not zero, or None if there are too many."""
    ids = np.flatnonzero(table)
    return ids if len(ids) * _DENSE_RATIO < len(table) else None


def _biases(table: np.ndarray) -> Biases | None:
    if (ids := _sparse_ids(table)) is None:
        return Biases(None, table)
    return Biases(ids, table[ids]) if len(ids) else None


def _ban(is_banned: np.ndarray) -> Ban | None:
    if (ids := _sparse_ids(is_banned)) is None:
        return Ban(bitmask=to_bitmask(~is_banned))
    return Ban(ids) if len(ids) else None
