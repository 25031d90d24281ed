"""One step as plain data: which rows it computes, and after which of them it draws a token."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vllm_piton.batch.request import Request


class Span(NamedTuple):
    """The consecutive rows of one request: tokens of its own, then any drafts."""

    request: Request
    first_row: int
    first_position: int
    tokens: Sequence[int]
    draws: range  # Into the step's draws. Empty until the prompt's last chunk.

    @property
    def positions(self) -> range:
        return range(self.first_position, self.first_position + len(self.tokens))


class Draw(NamedTuple):
    """A row whose logits choose a token, supposing that `drafts` are accepted before it."""

    request: Request
    row: int
    drafts: Sequence[int]

    @property
    def position(self) -> int:
        """Of the token to be chosen."""
        return len(self.request.tokens) + len(self.drafts)

    @property
    def generated(self) -> int:
        return self.position - self.request.prompt_length

    def history(self) -> "array[int]":
        return self.request.tokens + array("i", self.drafts)


class Step:
    def __init__(self, scheduled: Iterable[tuple[Request, int, Sequence[int]]]) -> None:
        """Takes each request with its number of rows, and the drafts among those."""
        self.spans: list[Span] = []
        self.draws: list[Draw] = []
        self.rows = 0
        for request, count, drafts in scheduled:
            self._add(request, count, drafts)

    def _add(self, request: Request, count: int, drafts: Sequence[int]) -> None:
        # The scheduler pads drafts with -1. Nothing from there on could be accepted.
        usable = drafts[: drafts.index(-1)] if -1 in drafts else drafts
        start, end = request.computed, request.computed + count - len(drafts)
        own = request.tokens[start:end]
        # A failed request draws no more tokens. Its prompt is computed all the same, because the
        # scheduler offers those blocks to other requests as soon as it has scheduled them.
        if request.failure and not own:
            return
        assert len(own) == end - start > 0

        first_draw = len(self.draws)
        if end == len(request.tokens) and not request.failure:
            last_row = self.rows + len(own) - 1
            self.draws += (Draw(request, last_row + i, usable[:i]) for i in range(len(usable) + 1))
            own.extend(usable)
        self.spans.append(Span(request, self.rows, start, own, range(first_draw, len(self.draws))))
        self.rows += len(own)

    def advance(self) -> None:
        """Moves on the requests that draw nothing. Their next chunk need not wait for `commit`."""
        for span in self.spans:
            if not span.draws:
                span.request.computed += len(span.tokens)

    def commit(self, drawn: Sequence[int]) -> dict[str, list[int]]:
        """Moves the other requests on, given a token for each draw. Returns each one's new tokens.

        A draft is accepted when it equals the token drawn in its place.
        """
        new_tokens = {}
        for span in (each for each in self.spans if each.draws):
            request = span.request
            if request.failure:
                request.computed += len(span.tokens)
                continue
            drafts, count = self.draws[span.draws[-1]].drafts, 1
            while count <= len(drafts) and drafts[count - 1] == drawn[span.draws[count - 1]]:
                count += 1
            new_tokens[request.id] = [drawn[draw] for draw in span.draws[:count]]
            request.tokens.extend(new_tokens[request.id])
            request.computed = len(request.tokens) - 1
        return new_tokens
