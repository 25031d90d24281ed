"""What a request asks of the sampler."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class Penalties(NamedTuple):
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0


@dataclass(frozen=True)
class PromptScoring:
    """Row i of a prompt's scores is the distribution of its token i + 1."""

    first_row: int = 0
    top: int | None = None
    # The tokens to score in each row from the first on, padded with -1.
    candidates: torch.Tensor | None = None


@dataclass(frozen=True)
class SamplingOptions:
    """Every token id here is within the vocabulary."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: Penalties | None = None

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_tokens: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()
    thinking_budget: int | None = None
    # Given out in the place of the first draws.
    forced_tokens: tuple[int, ...] = ()

    # Beside each sampled token, score these tokens, or else this many of the likeliest.
    scored_tokens: tuple[int, ...] = ()
    top_scores: int | None = None
    prompt_scoring: PromptScoring | None = None
