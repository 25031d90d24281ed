"""One step as plain data: which rows it computes, and after which of them it draws a token."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from vllm_piton.batch.request import Request
from vllm_piton.ops import NO_TOKEN


class Span(NamedTuple):
    """The consecutive rows of one request: tokens of its own, then any drafts."""

    request: Request
    first_index: int
    first_position: int
    tokens: Sequence[int]
    sample_indices: range  # Into the step's draws. Empty until the prompt's last chunk.

    @property
    def positions(self) -> range:
        return range(self.first_position, self.first_position + len(self.tokens))


class SamplePoint(NamedTuple):
    """A row whose logits choose a token, supposing that `drafts` are accepted before it."""

    request: Request
    token_index: int
    drafts: Sequence[int]

    @property
    def position(self) -> int:
        """Of the token to be chosen."""
        return len(self.request.tokens) + len(self.drafts)

    @property
    def num_output_tokens(self) -> int:
        return self.position - self.request.num_prompt_tokens

    def history(self, start: int) -> "array[int]":
        """A copy of the tokens from position `start` on, with the drafts."""
        tokens = self.request.tokens
        return tokens[start:] + array("i", self.drafts[max(0, start - len(tokens)) :])


class TokenRun(NamedTuple):
    """Tokens to compute in a request's blocks, whether they are its own or not."""

    request: Request
    first_position: int
    tokens: Sequence[int]


class HiddenStates(NamedTuple):
    """What a model has made of some rows, and where each of them lies in it."""

    tensor: Tensor
    token_indices: Sequence[int]

    def select(self, rows: Iterable[int]) -> "HiddenStates":
        return HiddenStates(self.tensor, [self.token_indices[row] for row in rows])


class Step:
    def __init__(self, scheduled: Iterable[tuple[Request, int, Sequence[int]]]) -> None:
        """Takes each request with the number of its own tokens to compute, and its drafts."""
        self.spans: list[Span] = []
        self.sample_points: list[SamplePoint] = []
        self.num_tokens = 0
        for request, count, drafts in scheduled:
            self._add(request, count, drafts)

    @classmethod
    def from_runs(cls, runs: Iterable[TokenRun]) -> "Step":
        """One that draws nothing."""
        step = cls(())
        for request, first_position, tokens in runs:
            step.spans.append(Span(request, step.num_tokens, first_position, tokens, range(0)))
            step.num_tokens += len(tokens)
        return step

    def split_by_token(self) -> "Step":
        """The same rows, each as if it were a request of its own."""
        return Step.from_runs(
            TokenRun(span.request, position, [token])
            for span in self.spans
            for position, token in zip(span.positions, span.tokens, strict=True)
        )

    def _add(self, request: Request, count: int, drafts: Sequence[int]) -> None:
        start, end = request.num_computed_tokens, request.num_computed_tokens + count
        own = request.tokens[start:end]
        # A failed request draws no more tokens. Its prompt is computed all the same, because the
        # scheduler offers those blocks to other requests as soon as it has scheduled them.
        if request.failure and not own:
            return
        assert len(own) == end - start > 0

        first_draw = len(self.sample_points)
        if end == len(request.tokens) and not request.failure and not request.pooling:
            last_row = self.num_tokens + len(own) - 1
            self.sample_points += (
                SamplePoint(request, last_row + i, drafts[:i]) for i in range(len(drafts) + 1)
            )
            own.extend(drafts)
        self.spans.append(
            Span(request, self.num_tokens, start, own, range(first_draw, len(self.sample_points)))
        )
        self.num_tokens += len(own)

    def advance_prefills(self) -> None:
        """Moves on the requests that draw nothing. Their next chunk need not wait for `commit`."""
        for span in self.spans:
            if not span.sample_indices:
                span.request.num_computed_tokens += len(span.tokens)

    def commit(self, drawn: Sequence[int]) -> dict[str, list[int]]:
        """Moves the other requests on, given a token for each draw. Returns each one's new tokens.

        A draft is accepted when it equals the token drawn in its place. A later draw without a
        token ends the run too, and fails nothing: the request may stop before it gets there.
        """
        new_tokens = {}
        for span in (each for each in self.spans if each.sample_indices):
            request = span.request
            if request.failure:
                request.num_computed_tokens += len(span.tokens)
                continue
            own = new_tokens[request.id] = [drawn[span.sample_indices[0]]]
            for draw in span.sample_indices[1:]:
                if self.sample_points[draw].drafts[-1] != own[-1] or drawn[draw] == NO_TOKEN:
                    break
                own.append(drawn[draw])
            request.tokens.extend(own)
            request.num_computed_tokens = len(request.tokens) - 1
        return new_tokens
