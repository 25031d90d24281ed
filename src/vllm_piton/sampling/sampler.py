"""The sampler: greedy, temperature, min-p, top-k and top-p (nucleus) sampling, with logprobs.

The order is: grammar, constraints, penalties, custom logits processors, thinking budget, and then
`ops.sample`. That operator applies temperature, min_p, top_k and top_p. Its reference is in
`ops/sampling.py`, and its CPU kernel in `csrc/kernels/sample.cpp`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from vllm_piton import ops
from vllm_piton.batch.request import Failure, Logprobs
from vllm_piton.batch.step import SamplePoint, Step
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.sampling.constraints import (
    ThinkingMarkers,
    apply_constraints,
    apply_grammar_bitmask,
)
from vllm_piton.sampling.logprobs import gather_logprobs

_ALL_RULED_OUT = Failure(
    "No token can be sampled: the request's constraints rule out every one.", is_client_error=True
)
_NAN_LOGITS = Failure(
    "No token can be sampled: the model's logits hold NaN. In float16, try --dtype bfloat16."
)


class SamplerOutput(NamedTuple):
    """The tokens sampled in one step, before drafts are accepted or rejected."""

    tokens: list[int]  # One per sample point. NO_TOKEN where nothing could be sampled.
    logprobs: dict[str, Logprobs]  # By request id, with one row per sample point of the request.


@dataclass(frozen=True)
class Sampler:
    """Samples tokens from logits.

    There is no generator state: a token's noise depends only on its request's seed and its
    position, so neither the batch nor a preemption changes the result.
    """

    tensors: SamplingTensors
    # These two are `--logprobs-mode`: report from after the sampling parameters are applied, and
    # report logits in place of logprobs.
    returns_processed: bool = False
    returns_logits: bool = False
    # Tokens that no request may sample.
    masked_tokens: Sequence[int] = ()
    thinking: ThinkingMarkers | None = None
    # Runs users' logits processors, which edit the logits in place.
    custom_processors: Callable[[torch.Tensor, Step], None] | None = None

    def sample(
        self, logits: torch.Tensor, step: Step, bitmasks: Mapping[str, np.ndarray]
    ) -> SamplerOutput:
        """Sample a token at each of the step's sample points, and gather the requested logprobs.

        `logits` is float32 [num_sample_points, vocab_size], and is overwritten. `bitmasks` has the
        grammar bitmasks by request id, with one row per sample point. A request whose next token
        cannot be sampled gets a `failure`.
        """
        self._apply_masks(logits, step, bitmasks)
        with_logprobs = [
            (span.request, slice(span.sample_indices.start, span.sample_indices.stop))
            for span in step.spans
            if span.sample_indices and span.request.options.num_logprobs is not None
        ]
        raw_logits = {
            request.id: logits[rows].clone()
            for request, rows in with_logprobs
            if not self.returns_processed
            and (self.custom_processors or request.options.edits_logits)
        }

        self._apply_options(logits, step.sample_points, bitmasks)
        if self.custom_processors:
            self.custom_processors(logits, step)
        tokens, arguments = self._sample_tokens(logits, step.sample_points)
        for span in step.spans:
            if span.sample_indices and tokens[span.sample_indices[0]] == ops.NO_TOKEN:
                has_nan = logits[span.sample_indices[0]].cpu().isnan().any()
                cause = _NAN_LOGITS if has_nan else _ALL_RULED_OUT
                span.request.failure = span.request.failure or cause

        logprobs = {}
        for request, rows in with_logprobs:
            sampled = [max(token, 0) for token in tokens[rows]]
            if self.returns_processed:
                parameters = (argument[rows] for argument in arguments[:4])
                reported = _apply_top_k_top_p(logits[rows].cpu(), sampled, *parameters)
            else:
                reported = raw_logits.pop(request.id, logits[rows])
            count, token_ids = request.options.num_logprobs or 0, request.options.logprob_token_ids
            logprobs[request.id] = gather_logprobs(
                self.to_logprobs(reported), sampled, count, token_ids
            )
        return SamplerOutput(tokens, logprobs)

    def sample_drafts(self, logits: torch.Tensor, points: Sequence[SamplePoint]) -> list[int]:
        """Sample draft tokens from a drafter's `logits` [len(points), vocab_size], overwritten.

        The options and the noise are the ones that the target model will use at the same positions.
        """
        self._apply_options(logits, points, {})
        return self._sample_tokens(logits, points)[0]

    def to_logprobs(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the log-softmax of `logits`, or `logits` if `--logprobs-mode` asks for logits."""
        return logits if self.returns_logits else logits.log_softmax(-1)

    def _apply_masks(
        self, logits: torch.Tensor, step: Step, bitmasks: Mapping[str, np.ndarray]
    ) -> None:
        if self.masked_tokens:
            logits[:, list(self.masked_tokens)] = -torch.inf
        for index, point in enumerate(step.sample_points):
            if (bitmask := bitmasks.get(point.request.id)) is not None:
                apply_grammar_bitmask(logits[index], bitmask[len(point.drafts)])

    def _apply_options(
        self,
        logits: torch.Tensor,
        points: Sequence[SamplePoint],
        bitmasks: Mapping[str, np.ndarray],
    ) -> None:
        if any(point.request.options.constraints for point in points):
            apply_constraints(logits, points, bitmasks)
        if any(point.request.options.penalties for point in points):
            ops.penalize(logits, *self.tensors.for_penalize(points))

    def _sample_tokens(
        self, logits: torch.Tensor, points: Sequence[SamplePoint]
    ) -> tuple[list[int], list[torch.Tensor]]:
        """Return the sampled tokens, and the arguments that `ops.sample` was called with."""
        for index, point in enumerate(points):
            if self.thinking and (budget := point.request.options.thinking_budget) is not None:
                self.thinking.enforce(logits[index], point, budget)
        arguments = self.tensors.for_sample(points)
        tokens = ops.sample(logits, *arguments).tolist()
        for index, point in enumerate(points):
            if point.num_output_tokens < len(forced := point.request.options.forced_tokens):
                tokens[index] = forced[point.num_output_tokens]
        return tokens, arguments


def _apply_top_k_top_p(
    logits: torch.Tensor, sampled: Sequence[int], temperature: torch.Tensor, *cutoffs: torch.Tensor
) -> torch.Tensor:
    """Return the logits that `ops.sample` sampled from. `cutoffs` are top_k, top_p and min_p."""
    if not temperature.all():
        return logits
    is_cut = ops.unnormalized_probs(logits, temperature, *cutoffs) == 0
    # At the very edge of top-p, a kernel's rounding may keep one token more than the reference.
    is_cut[range(len(sampled)), sampled] = False
    return (logits / temperature[:, None]).masked_fill(is_cut, -torch.inf)
