"""Edits of one row of logits, in place."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton.batch.step import Draw


def apply_grammar(logits: torch.Tensor, mask: np.ndarray) -> None:
    """Bit i of `mask` allows token i."""
    allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
    logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)


def apply_options(batch: torch.Tensor, row: int, draw: Draw, has_grammar: bool) -> None:
    options = draw.request.options
    if not (
        options.allowed_tokens or options.logit_bias or options.bad_words or options.min_tokens
    ):
        return
    logits = batch[row]
    if allowed := list(options.allowed_tokens):
        kept = logits[allowed]
        logits.fill_(-torch.inf)[allowed] = kept
    if bias := options.logit_bias:
        logits[list(bias)] += logits.new_tensor(list(bias.values()))
    if options.bad_words:
        logits[_completing(options.bad_words, draw)] = -torch.inf
    if draw.generated < options.min_tokens:
        stops = list(options.stop_tokens)
        kept = logits[stops]
        logits[stops] = -torch.inf
        # A finished grammar allows nothing but a stop.
        if has_grammar and logits.amax() == -torch.inf:
            logits[stops] = kept


def _completing(words: Sequence[tuple[int, ...]], draw: Draw) -> list[int]:
    """The tokens that would complete one of the words within the generated text."""
    made = draw.history()[draw.request.prompt_length :]
    return [
        word[-1] for word in words if len(word) == 1 or tuple(made[1 - len(word) :]) == word[:-1]
    ]


class ThinkingMarkers(NamedTuple):
    """The token sequences around a model's reasoning."""

    start: Sequence[int]
    natural_end: Sequence[int]
    forced_end: Sequence[int]

    def enforce(self, logits: torch.Tensor, draw: Draw, budget: int) -> None:
        """Once the reasoning has used its budget, allows only the next token of the forced end."""
        history = np.asarray(draw.history())
        start = _last_end(history, self.start)
        if start <= _last_end(history, self.natural_end) or len(history) - start < budget:
            return
        said = max(
            count
            for count in range(len(self.forced_end))
            if history[len(history) - count :].tolist() == list(self.forced_end[:count])
        )
        logits.fill_(-torch.inf)[self.forced_end[said]] = 0


def _last_end(tokens: np.ndarray, marker: Sequence[int]) -> int:
    """The index after the marker's last occurrence, or 0."""
    if len(tokens) < len(marker):
        return 0
    windows = np.lib.stride_tricks.sliding_window_view(tokens, len(marker))
    found = np.flatnonzero((windows == marker).all(axis=1))
    return int(found[-1]) + len(marker) if len(found) else 0
