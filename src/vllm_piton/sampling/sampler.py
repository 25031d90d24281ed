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
    tokens: list[int]  # One for each draw.
    logprobs: dict[str, Logprobs]  # By request, one row for each of its draws.


@dataclass(frozen=True)
class Sampler:
    """Keeps nothing between steps, so a draw depends only on its request and its position."""

    tensors: SamplingTensors
    # Whether scores are taken after the request's options have changed the logits.
    returns_processed: bool = False
    returns_logits: bool = False
    masked_tokens: Sequence[int] = ()
    thinking: ThinkingMarkers | None = None
    # Users' own processors, which edit the logits in place.
    custom_processors: Callable[[torch.Tensor, Step], None] | None = None

    def sample(
        self, logits: torch.Tensor, step: Step, grammars: Mapping[str, np.ndarray]
    ) -> SamplerOutput:
        """Overwrites `logits`, which has a row for each draw. So has a request's grammar."""
        self._restrict(logits, step, grammars)
        scored = [
            (span.request, slice(span.sample_indices.start, span.sample_indices.stop))
            for span in step.spans
            if span.sample_indices and span.request.options.num_logprobs is not None
        ]
        raw = {
            request.id: logits[rows].clone()
            for request, rows in scored
            if not self.returns_processed
            and (self.custom_processors or request.options.edits_logits)
        }

        self._apply_options(logits, step.sample_points, grammars)
        if self.custom_processors:
            self.custom_processors(logits, step)
        tokens, arguments = self._draw(logits, step.sample_points)
        for span in step.spans:
            if span.sample_indices and tokens[span.sample_indices[0]] == ops.NO_TOKEN:
                cause = (
                    _NAN_LOGITS
                    if logits[span.sample_indices[0]].cpu().isnan().any()
                    else _ALL_RULED_OUT
                )
                span.request.failure = span.request.failure or cause

        scores = {}
        for request, rows in scored:
            drawn = [max(token, 0) for token in tokens[rows]]
            if self.returns_processed:
                cuts = (each[rows] for each in arguments[:4])
                values = _truncated(logits[rows].cpu(), drawn, *cuts)
            else:
                values = raw.pop(request.id, logits[rows])
            top, listed = request.options.num_logprobs or 0, request.options.logprob_token_ids
            scores[request.id] = gather_logprobs(self.to_logprobs(values), drawn, top, listed)
        return SamplerOutput(tokens, scores)

    def sample_drafts(self, logits: torch.Tensor, draws: Sequence[SamplePoint]) -> list[int]:
        """From a drafter's logits: with the options and the noise that the target's will meet."""
        self._apply_options(logits, draws, {})
        return self._draw(logits, draws)[0]

    def to_logprobs(self, logits: torch.Tensor) -> torch.Tensor:
        return logits if self.returns_logits else logits.log_softmax(-1)

    def _restrict(
        self, logits: torch.Tensor, step: Step, grammars: Mapping[str, np.ndarray]
    ) -> None:
        if self.masked_tokens:
            logits[:, list(self.masked_tokens)] = -torch.inf
        for index, draw in enumerate(step.sample_points):
            if (masks := grammars.get(draw.request.id)) is not None:
                apply_grammar_bitmask(logits[index], masks[len(draw.drafts)])

    def _apply_options(
        self, logits: torch.Tensor, draws: Sequence[SamplePoint], grammars: Mapping[str, np.ndarray]
    ) -> None:
        if any(draw.request.options.constraints for draw in draws):
            apply_constraints(logits, draws, grammars)
        if any(draw.request.options.penalties for draw in draws):
            ops.penalize(logits, *self.tensors.for_penalize(draws))

    def _draw(
        self, logits: torch.Tensor, draws: Sequence[SamplePoint]
    ) -> tuple[list[int], list[torch.Tensor]]:
        """The tokens, and the arguments that they were drawn with."""
        for index, draw in enumerate(draws):
            if self.thinking and (budget := draw.request.options.thinking_budget) is not None:
                self.thinking.enforce(logits[index], draw, budget)
        arguments = self.tensors.for_sample(draws)
        tokens = ops.sample(logits, *arguments).tolist()
        for index, draw in enumerate(draws):
            if draw.num_output_tokens < len(forced := draw.request.options.forced_tokens):
                tokens[index] = forced[draw.num_output_tokens]
        return tokens, arguments


def _truncated(
    logits: torch.Tensor, drawn: Sequence[int], temperature: torch.Tensor, *cuts: torch.Tensor
) -> torch.Tensor:
    """The logits that the tokens were drawn from."""
    if not temperature.all():
        return logits
    cut = ops.unnormalized_probs(logits, temperature, *cuts) == 0
    # At the very edge of top-p, a kernel's rounding may keep one token more.
    cut[range(len(drawn)), drawn] = False
    return (logits / temperature[:, None]).masked_fill(cut, -torch.inf)
