"""The sampler: greedy, temperature, min-p, top-k and top-p (nucleus) sampling, with logprobs.

The order is: grammar, constraints, penalties, custom logits processors, thinking budget, and then
`ops.sample`. That operator applies temperature, min_p, top_k and top_p. Its reference is in
`ops/sampling.py`, and its CPU kernel in `csrc/kernels/sample.cpp`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm_piton import ops
from vllm_piton.batch.request import Failure, Logprobs
from vllm_piton.batch.step import SamplePoint, Step
from vllm_piton.devices.interface.copies import DeviceCopies
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.sampling.constraints import (
    Grammars,
    apply_constraints,
    apply_grammars,
    force_tokens,
)
from vllm_piton.sampling.logprobs import gather_logprobs, to_table
from vllm_piton.sampling.thinking import ThinkingMarkers

_ALL_RULED_OUT = Failure(
    "No token can be sampled: the request's constraints rule out every one.", is_client_error=True
)
_NAN_LOGITS = Failure(
    "No token can be sampled: the model's logits hold NaN. In float16, try --dtype bfloat16."
)


class SamplerOutput(NamedTuple):
    """The tokens sampled in one step, before drafts are accepted or rejected."""

    tokens: list[int]  # One per sample point. NO_TOKEN where nothing could be sampled.
    # One row for each sample point of the requests that ask for logprobs. A request reads as many
    # columns as it has asked for.
    logprobs: Logprobs | None
    # By request id: the requests whose next token could not be sampled.
    failures: dict[str, Failure]


class PendingSample(NamedTuple):
    """A step's sampling, which the device may not have finished."""

    token_ids: torch.Tensor  # [num_sample_points], on the device.
    # Waits for the device. It reads no request's state, so any thread may call it at any time.
    result: Callable[[], SamplerOutput]


@dataclass
class Sampler:
    """Samples tokens from logits.

    There is no generator state: a token's noise depends only on its request's seed and its
    position, so neither the batch nor a preemption changes the result. Each feature takes a fixed
    number of operators, however many requests use it.
    """

    tensors: SamplingTensors
    copies: DeviceCopies
    # These two are `--logprobs-mode`: report from after the sampling parameters are applied, and
    # report logits in place of logprobs.
    returns_processed: bool = False
    returns_logits: bool = False
    # Tokens that no request may sample.
    masked_tokens: Sequence[int] = ()
    thinking: ThinkingMarkers | None = None
    # Runs users' logits processors, which edit the logits in place.
    custom_processors: Callable[[torch.Tensor, Step], None] | None = None

    def sample(self, logits: torch.Tensor, step: Step, grammars: Grammars) -> PendingSample:
        """Sample a token at each of the step's sample points, and gather the requested logprobs.

        `logits` is float32 [num_sample_points, vocab_size], and is overwritten. The requests must
        have all their earlier tokens.
        """
        points = step.sample_points
        if grammars or self.masked_tokens:
            apply_grammars(logits, points, grammars, self.masked_tokens)
        options = [point.request.options for point in points]
        rows = [row for row, option in enumerate(options) if option.num_logprobs is not None]
        is_edited = self.custom_processors or any(option.edits_logits for option in options)
        reported = None
        if rows and not self.returns_processed:
            reported = self.to_logprobs(self._rows_of(logits, rows))
            reported = reported.clone() if reported is logits and is_edited else reported
        if is_edited:
            self._apply_options(logits, points, grammars)
        if self.custom_processors:
            self.custom_processors(logits, step)
        token_ids = self._sample_tokens(logits, points)
        # Only where tokens are banned can there be another cause of NO_TOKEN than NaN.
        peaks = logits.amax(-1) if is_edited or grammars else None
        gathered = self._logprobs(logits, reported, token_ids, points, rows) if rows else []
        download = self.copies.download(token_ids, *([] if peaks is None else [peaks]), *gathered)

        def result() -> SamplerOutput:
            host_ids, *rest = download()
            tokens, host_peaks = host_ids.tolist(), None if peaks is None else rest.pop(0)
            has_own_ids = [bool(options[row].logprob_token_ids) for row in rows]
            return SamplerOutput(
                tokens,
                to_table(rest, has_own_ids) if rest else None,
                failures_of(step, tokens, host_peaks),
            )

        return PendingSample(token_ids, result)

    def sample_drafts(self, logits: torch.Tensor, points: Sequence[SamplePoint]) -> list[int]:
        """Sample draft tokens from a drafter's `logits` [len(points), vocab_size], overwritten.

        The options and the noise are the ones that the target model will use at the same positions.
        """
        self._apply_options(logits, points, {})
        return self.copies.download(self._sample_tokens(logits, points))()[0].tolist()

    def to_logprobs(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the log-softmax of `logits`, or `logits` if `--logprobs-mode` asks for logits."""
        return logits if self.returns_logits else logits.log_softmax(-1)

    def _rows_of(self, tensor: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        if len(rows) == len(tensor):
            return tensor
        return tensor.index_select(0, *self.copies.upload(torch.tensor(rows)))

    def _apply_options(
        self, logits: torch.Tensor, points: Sequence[SamplePoint], grammars: Grammars
    ) -> None:
        if any(point.request.options.constraints for point in points):
            apply_constraints(logits, points, grammars)
        if any(point.request.options.penalties for point in points):
            ops.penalize(logits, *self.tensors.for_penalize(points))

    def _sample_tokens(self, logits: torch.Tensor, points: Sequence[SamplePoint]) -> torch.Tensor:
        thinking_ends, traced = {}, {}
        for row, point in enumerate(points):
            options = point.request.options
            if self.thinking and (budget := options.thinking_budget) is not None:
                thinking_ends[row] = self.thinking.forced_token(point, budget)
            if options.forced_tokens and point.num_output_tokens < len(options.forced_tokens):
                traced[row] = options.forced_tokens[point.num_output_tokens]
        if thinking_ends:
            force_tokens(logits, {row: x for row, x in thinking_ends.items() if x is not None})
        token_ids = ops.sample.undispatched(logits, *self.tensors.for_sample(points))
        if not traced:
            return token_ids
        host_ids = torch.tensor([traced.get(row, ops.NO_TOKEN) for row in range(len(points))])
        is_traced, traced_ids = self.copies.upload(host_ids >= 0, host_ids)
        return torch.where(is_traced, traced_ids, token_ids)

    def _logprobs(
        self,
        logits: torch.Tensor,
        raw_logprobs: torch.Tensor | None,
        token_ids: torch.Tensor,
        points: Sequence[SamplePoint],
        rows: Sequence[int],
    ) -> list[torch.Tensor]:
        """Gather what the sample points at `rows` report: `raw_logprobs`, or processed ones."""
        points, logprobs = [points[row] for row in rows], raw_logprobs
        sampled = self._rows_of(token_ids, rows).clamp(min=0)
        if logprobs is None:
            parameters = self.tensors.for_sample(points)[:4]
            logprobs = self.to_logprobs(
                ops.processed_logits(self._rows_of(logits, rows), sampled, *parameters)
            )
        options, columns = [point.request.options for point in points], sampled[:, None]
        if width := max(len(option.logprob_token_ids) for option in options):
            padded = [(*option.logprob_token_ids, *[0] * width)[:width] for option in options]
            columns = torch.cat((columns, *self.copies.upload(torch.tensor(padded))), dim=1)
        counts = (0 if x.logprob_token_ids else x.num_logprobs or 0 for x in options)
        return gather_logprobs(logprobs, columns, max(counts))


def failures_of(
    step: Step, tokens: Sequence[int], peaks: torch.Tensor | None = None
) -> dict[str, Failure]:
    """Return why requests have no next token. `peaks` has each sample point's highest logit."""
    if ops.NO_TOKEN not in tokens:
        return {}
    firsts = ((span.request, span.sample_indices[0]) for span in step.spans if span.sample_indices)
    return {
        request.id: _NAN_LOGITS if peaks is None or peaks[row].isnan() else _ALL_RULED_OUT
        for request, row in firsts
        if tokens[row] == ops.NO_TOKEN
    }
