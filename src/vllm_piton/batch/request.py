"""The state that the model runner keeps for each request between steps."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from vllm_piton.batch.options import SamplingOptions

# One request's block ids, for each KV cache group.
BlockIds = Sequence[Sequence[int]]
# The modality of the prompt embeddings in a chat that also has images. No encoder reads them.
PROMPT_EMBEDS = "prompt_embeds"


class Logprobs(NamedTuple):
    """The logprobs at some positions, on the host. Column 0 is each position's actual token."""

    token_ids: torch.Tensor  # [num_positions, 1 + num_logprobs]
    values: torch.Tensor  # [num_positions, 1 + num_logprobs]
    ranks: torch.Tensor  # [num_positions]: the actual token's rank, where 1 is the likeliest.


class Failure(NamedTuple):
    """An error that ends one request and leaves the engine running."""

    message: str
    # True if the request is at fault, which the API server reports as a bad request.
    is_client_error: bool = False


@dataclass(slots=True)
class AcceptanceRate:
    """A decaying count of how often proposed draft tokens were right."""

    hits: float = 0.0
    trials: float = 0.0

    def record(self, hit: bool) -> None:
        """Count one proposed token. `hit` is whether the target model sampled the same token."""
        self.hits += hit
        self.trials += 1

    def decay(self, factor: float) -> None:
        """Multiply the weight of all trials so far by `factor`."""
        self.hits *= factor
        self.trials *= factor

    def estimate(self, prior: float) -> float:
        """Return the probability of a hit. The probability `prior` weighs as much as two trials."""
        return (self.hits + 2 * prior) / (self.trials + 2)


@dataclass(slots=True)
class DraftState:
    """One request's speculative decoding state."""

    # The tokens that the proposer expects after the request's last token.
    proposals: list[int] = field(default_factory=list)
    # The first few proposals, which the next step verifies.
    drafts: list[int] = field(default_factory=list)
    # For the first proposal of a step, and for a proposal that follows a right one.
    first_acceptance: AcceptanceRate = field(default_factory=AcceptanceRate)
    later_acceptance: AcceptanceRate = field(default_factory=AcceptanceRate)
    # In self-drafting: the range of each draft's margin, if the model has made the drafts.
    margin_ranges: Sequence[int] = ()
    # In self-drafting: whether the last step's lookup was right about its first token.
    has_matched: bool = False
    # How many of the request's tokens are in a draft model's KV cache.
    num_computed_tokens: int = 0


class SsmStateLocation(NamedTuple):
    """Where a request's SSM state after `num_tokens` tokens is stored.

    `block_index` indexes the request's block ids. The state after each draft token is in one of the
    blocks that follow.
    """

    num_tokens: int
    block_index: int


class MropePositions(NamedTuple):
    """A request's M-RoPE positions. After the prompt, each axis is the position plus `delta`."""

    prompt_positions: list[list[int]]  # [num_axes][num_prompt_tokens]
    delta: int


class PromptEmbeds(NamedTuple):
    """The embeddings that a request gives for its prompt, from `first_position` to its end."""

    first_position: int
    rows: torch.Tensor  # [num_positions, hidden_size], on the host and in the model's dtype.
    # For each position of the whole prompt, whether it takes its token instead. None if none does.
    is_token: Sequence[bool] | None


@dataclass(eq=False, slots=True)
class Request:
    """Everything that the model runner keeps about one request between steps."""

    id: str
    tokens: "array[int]"  # The prompt, then the output so far.
    num_prompt_tokens: int
    num_computed_tokens: int  # How many of `tokens` are in the KV cache.
    block_ids: list[list[int]]  # For each KV cache group.
    options: SamplingOptions
    max_seq_len: int = 0  # The limit on `len(tokens)`.
    failure: Failure | None = None
    # True if the request was scheduled for other weights than the runner has, or on a cached prefix
    # with invalid blocks. It is then left out of every step until the scheduler admits it again.
    is_skipped: bool = False
    # Suffix decoding drafts only from the outputs of requests with the same scope.
    draft_scope: int = 0
    draft_state: DraftState = field(default_factory=DraftState)
    # One entry for each chunk of the prompt so far.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    prompt_token_id_logprobs: list[torch.Tensor] = field(default_factory=list)
    # The last step's first position and hidden states, if the engine extracts hidden states.
    extracted_hidden_states: tuple[int, torch.Tensor] | None = None
    # Set once a model with SSM layers has run a step of this request.
    ssm_state_location: SsmStateLocation | None = None
    # The types of these three belong to `plugin/`. `pooling` is None for a request that generates.
    lora_request: Any = None
    mm_features: list[Any] = field(default_factory=list)
    pooling: Any = None
    mrope_positions: MropePositions | None = None
    # Kept until the prompt is computed. `tokens` has 0 for a position without a token id.
    prompt_embeds: PromptEmbeds | None = None
    # The positions with token type 1: the second text of a cross-encoder's pair.
    second_segment: range = range(0)

    @property
    def has_invalid_blocks(self) -> bool:
        """Whether the request's KV cache is unwritten, or may lack an image that failed."""
        return self.is_skipped or bool(self.failure and self.mm_features)

    @property
    def num_remaining_tokens(self) -> int:
        """How many more tokens the request may generate."""
        return self.max_seq_len - len(self.tokens)
