"""The batch of one step as plain data: the tokens to compute, and the tokens to sample after.

Prefill chunks, decode tokens and draft tokens share one flat batch. Drafts are accepted or rejected
in `Step.commit`.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from vllm_piton.batch.request import Request
from vllm_piton.ops import NO_TOKEN


class Span(NamedTuple):
    """One request's consecutive tokens in a step: uncomputed tokens, then any draft tokens."""

    request: Request
    first_index: int  # In the step's flat batch of tokens.
    first_position: int  # In the request's sequence.
    tokens: Sequence[int]
    sample_indices: range  # Into `Step.sample_points`. Empty before the prompt's last chunk.

    @property
    def positions(self) -> range:
        """The positions of the span's tokens in their request's sequence."""
        return range(self.first_position, self.first_position + len(self.tokens))


class SamplePoint(NamedTuple):
    """A token of a step whose logits are sampled, supposing that `drafts` are accepted first."""

    request: Request
    token_index: int  # In the step's flat batch of tokens.
    drafts: Sequence[int]

    @property
    def position(self) -> int:
        """The position that the sampled token will have in its request's sequence."""
        return len(self.request.tokens) + len(self.drafts)

    @property
    def num_output_tokens(self) -> int:
        """How many output tokens, drafts included, come before the sampled token."""
        return self.position - self.request.num_prompt_tokens

    def history(self, start: int) -> "array[int]":
        """Return a copy of the request's tokens and the drafts, from position `start` on."""
        tokens = self.request.tokens
        return tokens[start:] + array("i", self.drafts[max(0, start - len(tokens)) :])


class TokenRun(NamedTuple):
    """Consecutive tokens to compute from `first_position`, in `request`'s KV cache blocks.

    They may differ from the request's tokens: a drafter passes drafts, or tokens shifted by one.
    """

    request: Request
    first_position: int
    tokens: Sequence[int]


class HiddenStates(NamedTuple):
    """The hidden states of some tokens: token i has `tensor[token_indices[i]]`.

    `tensor` is a forward pass's whole output, [num_padded_tokens, hidden_size], and may have
    auxiliary hidden states as further columns. Context parallelism reorders its tokens.
    """

    tensor: Tensor
    token_indices: Sequence[int]

    def select(self, indices: Iterable[int]) -> "HiddenStates":
        """Return the hidden states of the tokens at `indices`, without copying the tensor."""
        return HiddenStates(self.tensor, [self.token_indices[index] for index in indices])


class Step:
    """The batch of one forward pass: a `Span` per request, and a `SamplePoint` per logits row."""

    def __init__(self, scheduled: Iterable[tuple[Request, int, Sequence[int]]]) -> None:
        """Build the batch from (request, number of non-draft tokens to compute, draft tokens)."""
        self.spans: list[Span] = []
        spans, index, num_samples = self.spans, 0, 0
        for request, num_tokens, drafts in scheduled:
            start, first_sample = request.num_computed_tokens, num_samples
            tokens = request.tokens[start : start + num_tokens]
            # A failed request samples no more tokens. Its prompt is still computed, because the
            # scheduler puts blocks into the prefix cache as soon as it has scheduled them.
            if request.failure and not tokens:
                continue
            assert len(tokens) == num_tokens > 0
            is_last_chunk = start + num_tokens == len(request.tokens)
            if is_last_chunk and not request.failure and not request.pooling:
                num_samples += 1 + len(drafts)
                if drafts:
                    tokens.extend(drafts)
            # `Span(...)` would take twice as long, and the device waits for this loop.
            fields = request, index, start, tokens, range(first_sample, num_samples)
            spans.append(tuple.__new__(Span, fields))
            index += len(tokens)
        self.num_tokens = index
        # Whether the step samples after every one of its tokens, as in decode with any drafts.
        self.is_decode = num_samples == index

    @cached_property
    def sample_points(self) -> list[SamplePoint]:
        """Each span's last token before its drafts, and each draft. Built after the launch."""
        points = []
        for request, first_index, _, tokens, sample_indices in self.spans:
            if len(sample_indices) == 1:
                fields: tuple[object, ...] = request, first_index + len(tokens) - 1, []
                points.append(tuple.__new__(SamplePoint, fields))
                continue
            first_draft = len(tokens) - len(sample_indices) + 1
            for end in range(first_draft, len(tokens) + 1):
                drafts = list(tokens[first_draft:end])
                points.append(SamplePoint(request, first_index + end - 1, drafts))
        return points

    def sampled_token_indices(self) -> list[int]:
        """Return the `token_index` of each sample point, without building those."""
        ends = ((x.first_index + len(x.tokens), len(x.sample_indices)) for x in self.spans)
        return [index for end, count in ends for index in range(end - count, end)]

    @property
    def max_query_len(self) -> int:
        """The most tokens that one request has in this step."""
        if self.num_tokens == len(self.spans):
            return min(self.num_tokens, 1)
        return max(len(span.tokens) for span in self.spans)

    @classmethod
    def from_runs(cls, runs: Iterable[TokenRun]) -> "Step":
        """Return a step that computes `runs` and has no sample points."""
        step = cls(())
        step.is_decode = False
        for request, first_position, tokens in runs:
            step.spans.append(Span(request, step.num_tokens, first_position, tokens, range(0)))
            step.num_tokens += len(tokens)
        return step

    def split_by_token(self) -> "Step":
        """Return a step of the same tokens in which each token is a span, as in pure decode."""
        return Step.from_runs(
            TokenRun(span.request, position, [token])
            for span in self.spans
            for position, token in zip(span.positions, span.tokens, strict=True)
        )

    def advance_prefills(self) -> None:
        """Mark the tokens of the requests that sample nothing in this step as computed.

        The next chunk of such a prompt then need not wait for `commit`.
        """
        for span in self.spans:
            if not span.sample_indices:
                span.request.num_computed_tokens += len(span.tokens)

    def commit(self, sampled: Sequence[int]) -> dict[str, list[int]]:
        """Append the accepted tokens to their requests, and return them by request id.

        `sampled` has one token per sample point. A draft is accepted if it equals the token sampled
        at its position. NO_TOKEN after a draft also ends the accepted run, without failing the
        request, which may stop before it gets that far.
        """
        new_tokens = {}
        for span in (span for span in self.spans if span.sample_indices):
            request = span.request
            if request.failure:
                request.num_computed_tokens += len(span.tokens)
                continue
            accepted = new_tokens[request.id] = [sampled[span.sample_indices[0]]]
            for index in span.sample_indices[1:]:
                if (
                    self.sample_points[index].drafts[-1] != accepted[-1]
                    or sampled[index] == NO_TOKEN
                ):
                    break
                accepted.append(sampled[index])
            request.tokens.extend(accepted)
            request.num_computed_tokens = len(request.tokens) - 1
        return new_tokens
