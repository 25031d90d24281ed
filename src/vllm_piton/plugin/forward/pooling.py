"""Embeddings, classes and scores: a model's own pooler, on the hidden states of a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.pooling_params import PoolingParams
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from vllm_piton.batch.request import Failure, Request
from vllm_piton.batch.step import HiddenStates, Span, Step

_TASKS = frozenset({"embed", "classify", "token_embed", "token_classify", "embed&token_classify"})


class PoolingRequest(NamedTuple):
    """A request's record."""

    params: PoolingParams
    states: PoolingStates


def supported_pooling_tasks(model: Any) -> tuple[str, ...]:
    return tuple(sorted(_TASKS & model.pooler.get_supported_tasks()))


class PoolingRunner:
    def __init__(self, model: Any) -> None:
        self._pooler = model.pooler
        # Scores documents against a query's tokens, which it keeps.
        self.late_interaction = LateInteractionRunner(enable_flash=False)

    def admit(self, request: Request) -> None:
        params = request.pooling.params
        self._pooler.get_pooling_updates(params.task).apply(params)
        self.late_interaction.register_request(request.id, params)

    def pool(self, step: Step, states: HiddenStates) -> dict[str, Tensor]:
        """For the requests whose last rows these are."""
        spans = [span for span in step.spans if not span.request.failure]
        kept = [list(span.request.pooling.states.hidden_states_cache) for span in spans]
        try:
            return self._pool(spans, states) if spans else {}
        except Exception:
            results: dict[str, Tensor] = {}
            for span, earlier in zip(spans, kept, strict=True):
                span.request.pooling.states.hidden_states_cache = earlier
                results |= self._alone(span, states)
            return results

    def _alone(self, span: Span, states: HiddenStates) -> dict[str, Tensor]:
        try:
            return self._pool([span], states)
        except Exception as error:
            span.request.failure = Failure(f"The model cannot pool this request: {error}", True)
            return {}

    def _pool(self, spans: Sequence[Span], states: HiddenStates) -> dict[str, Tensor]:
        rows = [
            states.token_indices[s.first_index + at] for s in spans for at in range(len(s.tokens))
        ]
        hidden = torch.embedding(states.tensor, torch.tensor(rows, device=states.tensor.device))
        metadata, names = _metadata(spans, hidden.device), [span.request.id for span in spans]
        finished = metadata.get_pooling_cursor().get_finished_mask()
        results = self.late_interaction.postprocess_pooler_output(
            self._pooler(hidden, metadata), metadata.pooling_params, names, finished
        )
        if isinstance(results, Tensor):
            results = results.cpu()
        done = zip(names, results, finished, strict=True)
        # Copies, since the whole of a view's storage would be sent.
        return {
            name: own.to("cpu", copy=True) for name, own, ends in done if ends and own is not None
        }


def _metadata(spans: Sequence[Span], device: torch.device) -> PoolingMetadata:
    requests = [span.request for span in spans]
    params, tokens = [request.pooling.params for request in requests], None
    if any(each.requires_token_ids for each in params):
        prompts = [torch.tensor(request.tokens) for request in requests]
        tokens = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True)
    lengths = torch.tensor([request.num_prompt_tokens for request in requests])
    metadata = PoolingMetadata(lengths, None, tokens, params, [r.pooling.states for r in requests])
    ends = torch.tensor([span.positions.stop for span in spans])
    metadata.build_pooling_cursor(np.array([len(span.tokens) for span in spans]), ends, device)
    return metadata
