from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from vllm_piton.batch.options import SamplingOptions


class Scores(NamedTuple):
    """For each of some positions: its token's score and rank, then the scores of other tokens."""

    tokens: torch.Tensor
    values: torch.Tensor
    ranks: torch.Tensor


class Failure(NamedTuple):
    message: str
    by_client: bool = False


@dataclass(eq=False, slots=True)
class Request:
    """All that is kept of a request between steps."""

    id: str
    tokens: "array[int]"  # The prompt, then what was generated.
    prompt_length: int
    computed: int  # How many of the tokens are in the cache.
    blocks: list[list[int]]  # For each cache group.
    options: SamplingOptions
    failure: Failure | None = None
    # Of the prompt's chunks so far.
    prompt_scores: list[Scores] = field(default_factory=list)
    candidate_scores: list[torch.Tensor] = field(default_factory=list)
