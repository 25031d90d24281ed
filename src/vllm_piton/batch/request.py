from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from vllm_piton.batch.options import SamplingOptions

# A request's, for each cache group.
Blocks = Sequence[Sequence[int]]


class Scores(NamedTuple):
    """For each of some positions: its token's score and rank, then the scores of other tokens."""

    tokens: torch.Tensor
    values: torch.Tensor
    ranks: torch.Tensor


class Failure(NamedTuple):
    message: str
    by_client: bool = False


@dataclass(slots=True)
class Tally:
    """How often a guess was right of late."""

    hits: float = 0.0
    trials: float = 0.0

    def count(self, hit: bool) -> None:
        self.hits += hit
        self.trials += 1

    def fade(self, factor: float) -> None:
        self.hits *= factor
        self.trials *= factor

    def chance(self, prior: float) -> float:
        """The prior weighs as much as two trials."""
        return (self.hits + 2 * prior) / (self.trials + 2)


@dataclass(slots=True)
class Drafting:
    # At the tokens after the request's last. The next step checks the first few: the drafts.
    guesses: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    # Of first guesses, and of those that follow a right one.
    first: Tally = field(default_factory=Tally)
    later: Tally = field(default_factory=Tally)
    # How many positions are in a draft model's cache.
    computed: int = 0


class Kept(NamedTuple):
    """The state after so many tokens is in this one of its blocks. Those after drafts follow."""

    tokens: int
    block: int


class Axes(NamedTuple):
    """Rotary positions in several dimensions. After the prompt, all go on as the position does."""

    of_prompt: list[list[int]]
    shift: int


@dataclass(eq=False, slots=True)
class Request:
    """All that is kept of a request between steps."""

    id: str
    tokens: "array[int]"  # The prompt, then what was generated.
    prompt_length: int
    computed: int  # How many of the tokens are in the cache.
    blocks: list[list[int]]  # For each cache group.
    options: SamplingOptions
    longest: int = 0  # The most tokens that it may come to have.
    failure: Failure | None = None
    # True if the scheduler has planned it for other weights than the runner has, or on a void
    # prefix. It is then left out of every step, until it is admitted again.
    is_skipped: bool = False
    # Only requests of one scope draft from each other's answers.
    scope: int = 0
    drafting: Drafting = field(default_factory=Drafting)
    # Of the prompt's chunks so far.
    prompt_scores: list[Scores] = field(default_factory=list)
    candidate_scores: list[torch.Tensor] = field(default_factory=list)
    # The last step's first position and its hidden states, if they are extracted.
    states: tuple[int, torch.Tensor] | None = None
    # For state-space layers, once a step has run.
    kept: Kept | None = None
    # The plugin's own records: of its LoRA adapter, of its images, and if it generates nothing.
    adapter: Any = None
    images: list[Any] = field(default_factory=list)
    pooling: Any = None
    axes: Axes | None = None
    # The positions of the second text, in a pair that is scored.
    second_text: range = range(0)

    @property
    def is_void(self) -> bool:
        """True if its KV cache is unwritten, or may have been computed without an image."""
        return self.is_skipped or bool(self.failure and self.images)

    @property
    def tokens_left(self) -> int:
        return self.longest - len(self.tokens)
