"""A request's sampling parameters (temperature, top-k, top-p, penalties, logprobs), parsed."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch


class Penalties(NamedTuple):
    """A request's repetition, frequency and presence penalties. The defaults change no logit."""

    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0


@dataclass(frozen=True)
class PromptLogprobsOptions:
    """The prompt logprobs that a request asks for. The logits at position i predict token i + 1."""

    # The first position whose logits are used.
    start: int = 0
    # How many of the likeliest tokens to report beside each prompt token. None for no report.
    num_logprobs: int | None = None
    # [num_positions, n]: further tokens to report at each position from `start`, padded with -1.
    token_ids: torch.Tensor | None = None


class Biases(NamedTuple):
    """A float32 bias for some of the vocabulary's tokens.

    Sparse: `ids` [n] lists distinct tokens, and `values` is [n]. Dense: `ids` is None, and `values`
    is [vocab_size].
    """

    ids: np.ndarray | None
    values: np.ndarray


class Ban(NamedTuple):
    """Tokens that may not be sampled: a few as int64 `ids`, or many as a `bitmask`.

    The bitmask is int32 [vocab_size / 32 rounded up], with bit i set if token i is allowed.
    """

    ids: np.ndarray | None = None
    bitmask: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Constraints:
    """A request's `logit_bias`, `allowed_token_ids`, `bad_words` and stop tokens, compiled.

    Applying a list costs at most one pass over the logits. Requests with equal lists share one
    object, so it is read-only.
    """

    biases: Biases | None = None
    # What is not among the allowed tokens, or is a bad word by itself.
    ban: Ban | None = None
    # Banned until the request has `min_tokens`.
    stops: Ban | None = None
    # For bad words of several tokens: prefix length -> the prefix as int32 bytes -> last tokens.
    bad_word_ends: Mapping[int, Mapping[bytes, "array[int]"]] = field(default_factory=dict)


@dataclass(slots=True)
class ThinkingBudget:
    """A request's `thinking_token_budget`, and where its reasoning markers were last seen."""

    max_tokens: int
    # How many of the request's tokens have been searched for the markers.
    num_searched_tokens: int = 0
    # The positions after the last start marker and the last end marker that were found, or 0.
    start: int = 0
    end: int = 0


@dataclass(frozen=True)
class SamplingOptions:
    """Piton's counterpart of vLLM's `SamplingParams`. Every token id is within the vocabulary."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: Penalties | None = None
    # The distinct tokens of the prompt, if there is a repetition penalty.
    prompt_token_set: "array[int]" = field(default_factory=lambda: array("i"))

    constraints: Constraints | None = None
    min_tokens: int = 0
    # None with `ignore_eos`.
    eos_token_id: int | None = None
    thinking_budget: ThinkingBudget | None = None
    # Returned in place of the first sampled tokens: vLLM's `trace_decode_token_ids`.
    forced_tokens: tuple[int, ...] = ()

    # Beside each sampled token, report the logprobs of `logprob_token_ids`, or else of the
    # `num_logprobs` likeliest tokens. With `num_logprobs` None, report nothing.
    logprob_token_ids: tuple[int, ...] = ()
    num_logprobs: int | None = None
    prompt_logprobs: PromptLogprobsOptions | None = None

    @property
    def edits_logits(self) -> bool:
        """Whether the sampler changes this request's logits in place before it samples."""
        return bool(self.constraints or self.penalties or self.thinking_budget)
