"""Compiles the lists of tokens in a request's sampling parameters, once, as it is admitted."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.batch.options import Constraints, TokenValues

# From one token in this many on, a vectorized pass over all logits is faster than indexing. So a
# list never takes more than 4 bytes for each token of the vocabulary, nor 128 for each of its own.
_DENSE_FROM = 32


class TokenLists(NamedTuple):
    """As a request gives them: of any length, and with duplicates."""

    bias: Mapping[int, float]
    allowed: Sequence[int]
    bad_words: Sequence[Sequence[int]]
    stops: Collection[int]


class ConstraintCompiler:
    """Ids outside the vocabulary are left out, since no such token can be sampled."""

    def __init__(self, vocab_size: int) -> None:
        self._vocabulary = vocab_size
        self._last: tuple[TokenLists, Constraints] | None = None

    def compile(self, lists: TokenLists) -> Constraints | None:
        """Equal lists in a row get the same object. So do the `n` children of one request."""
        if not any(lists):
            return None
        if not self._last or self._last[0] != lists:
            # Copies, since a caller may change its lists for its next request.
            self._last = TokenLists._make(map(copy, lists)), self._compile(lists)
        return self._last[1]

    def _compile(self, lists: TokenLists) -> Constraints:
        words = [word for word in lists.bad_words if word and self._known(word)[1].all()]
        word_ends: dict[int, dict[bytes, array[int]]] = {}
        for *first, last in {tuple(word) for word in words if len(word) > 1}:
            by_prefix = word_ends.setdefault(len(first), {})
            by_prefix.setdefault(array("i", first).tobytes(), array("q")).append(last)
        return Constraints(
            bias=self._table(lists.bias, np.fromiter(lists.bias.values(), np.float64), 0),
            allowed=self._table(lists.allowed, np.inf, -np.inf),
            banned=self._table([word[0] for word in words if len(word) == 1], -np.inf, np.inf),
            stops=self._table(lists.stops, -np.inf, np.inf),
            bad_word_ends=word_ends,
        )

    def _known(self, tokens: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and whether each is in the vocabulary."""
        ids = np.fromiter(tokens, np.int64, len(tokens))
        return ids, (ids >= 0) & (ids < self._vocabulary)

    def _table(
        self, tokens: Collection[int], values: np.ndarray | float, otherwise: float
    ) -> TokenValues | None:
        if not tokens:
            return None
        ids, is_known = self._known(tokens)
        row = np.full(self._vocabulary, otherwise, np.float32)
        with np.errstate(over="ignore"):
            row[ids[is_known]] = np.broadcast_to(values, ids.shape)[is_known]
        listed = np.flatnonzero(row != otherwise)
        if len(listed) * _DENSE_FROM >= self._vocabulary:
            return TokenValues(None, torch.from_numpy(row))
        return TokenValues(torch.from_numpy(listed), torch.from_numpy(row[listed]))
