from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from vllm_piton.batch.options import SamplingOptions

# A request's, for each cache group.
BlockIds = Sequence[Sequence[int]]


class Logprobs(NamedTuple):
    """For each of some positions: its token's score and rank, then the scores of other tokens."""

    token_ids: torch.Tensor
    values: torch.Tensor
    ranks: torch.Tensor


class Failure(NamedTuple):
    message: str
    is_client_error: bool = False


@dataclass(slots=True)
class AcceptanceRate:
    """How often a guess was right of late."""

    hits: float = 0.0
    trials: float = 0.0

    def record(self, hit: bool) -> None:
        self.hits += hit
        self.trials += 1

    def decay(self, factor: float) -> None:
        self.hits *= factor
        self.trials *= factor

    def estimate(self, prior: float) -> float:
        """The prior weighs as much as two trials."""
        return (self.hits + 2 * prior) / (self.trials + 2)


@dataclass(slots=True)
class DraftState:
    # At the tokens after the request's last. The next step checks the first few: the drafts.
    proposals: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    # Of first guesses, and of those that follow a right one.
    first_acceptance: AcceptanceRate = field(default_factory=AcceptanceRate)
    later_acceptance: AcceptanceRate = field(default_factory=AcceptanceRate)
    # How many positions are in a draft model's cache.
    num_computed_tokens: int = 0


class SsmStateLocation(NamedTuple):
    """The state after so many tokens is in this one of its blocks. Those after drafts follow."""

    num_tokens: int
    block_index: int


class MropePositions(NamedTuple):
    """Rotary positions in several dimensions. After the prompt, all go on as the position does."""

    prompt_positions: list[list[int]]
    delta: int


@dataclass(eq=False, slots=True)
class Request:
    """All that is kept of a request between steps."""

    id: str
    tokens: "array[int]"  # The prompt, then what was generated.
    num_prompt_tokens: int
    num_computed_tokens: int  # How many of the tokens are in the cache.
    block_ids: list[list[int]]  # For each cache group.
    options: SamplingOptions
    max_seq_len: int = 0  # The most tokens that it may come to have.
    failure: Failure | None = None
    # True if the scheduler has planned it for other weights than the runner has, or on a void
    # prefix. It is then left out of every step, until it is admitted again.
    is_skipped: bool = False
    # Only requests of one scope draft from each other's answers.
    draft_scope: int = 0
    draft_state: DraftState = field(default_factory=DraftState)
    # Of the prompt's chunks so far.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    prompt_token_id_logprobs: list[torch.Tensor] = field(default_factory=list)
    # The last step's first position and its hidden states, if they are extracted.
    extracted_hidden_states: tuple[int, torch.Tensor] | None = None
    # For state-space layers, once a step has run.
    ssm_state_location: SsmStateLocation | None = None
    # The plugin's own records: of its LoRA adapter, of its images, and if it generates nothing.
    lora_request: Any = None
    mm_features: list[Any] = field(default_factory=list)
    pooling: Any = None
    mrope_positions: MropePositions | None = None
    # The positions of the second text, in a pair that is scored.
    second_segment: range = range(0)

    @property
    def has_invalid_blocks(self) -> bool:
        """True if its KV cache is unwritten, or may have been computed without an image."""
        return self.is_skipped or bool(self.failure and self.mm_features)

    @property
    def num_remaining_tokens(self) -> int:
        return self.max_seq_len - len(self.tokens)
