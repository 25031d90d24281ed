"""What a request asks of the sampler."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class Penalties(NamedTuple):
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0


@dataclass(frozen=True)
class PromptLogprobsOptions:
    """Row i of a prompt's scores is the distribution of its token i + 1."""

    start: int = 0
    num_logprobs: int | None = None
    # The tokens to score in each row from the first on, padded with -1.
    token_ids: torch.Tensor | None = None


class TokenValues(NamedTuple):
    """A float32 value for some of the vocabulary's tokens, on the host.

    A few tokens are listed in `ids`, each once. With many, `ids` is None, and `values` has an entry
    for every token.
    """

    ids: torch.Tensor | None
    values: torch.Tensor


@dataclass(frozen=True, eq=False)
class Constraints:
    """A request's lists of tokens, in forms that cost a step no more than a pass over the logits.

    Requests with equal lists share one, so nothing writes to it.
    """

    bias: TokenValues | None = None
    # These three hold an upper bound on each logit: inf for an allowed token, and else -inf.
    allowed: TokenValues | None = None
    banned: TokenValues | None = None
    # Banned until the request has `min_tokens`.
    stops: TokenValues | None = None
    # The last tokens of the bad words that have several, by the bytes of their other tokens as
    # int32, and first by the number of those.
    bad_word_ends: Mapping[int, Mapping[bytes, "array[int]"]] = field(default_factory=dict)


@dataclass(slots=True)
class ThinkingBudget:
    """How many tokens a request may reason for, and where its reasoning markers were last seen."""

    max_tokens: int
    # How many of the request's tokens have been searched for the markers.
    num_searched_tokens: int = 0
    # The positions after the last start marker and the last end marker among those, or 0.
    start: int = 0
    end: int = 0


@dataclass(frozen=True)
class SamplingOptions:
    """Every token id here is within the vocabulary."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: Penalties | None = None
    # Each token of the prompt once, if there is a repetition penalty.
    prompt_token_set: "array[int]" = field(default_factory=lambda: array("i"))

    constraints: Constraints | None = None
    min_tokens: int = 0
    thinking_budget: ThinkingBudget | None = None
    # Given out in the place of the first draws.
    forced_tokens: tuple[int, ...] = ()

    # Beside each sampled token, score these tokens, or else this many of the likeliest.
    logprob_token_ids: torch.Tensor | None = None
    num_logprobs: int | None = None
    prompt_logprobs: PromptLogprobsOptions | None = None

    @property
    def edits_logits(self) -> bool:
        return bool(self.constraints or self.penalties or self.thinking_budget)
