"""Pooling models (embed, classify, score): runs the model's pooler on a step's hidden states."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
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
    """A pooling request's parameters, and what its pooler keeps between prefill chunks."""

    params: PoolingParams
    states: PoolingStates


def supported_pooling_tasks(model: Any) -> tuple[str, ...]:
    """Return the pooling tasks that both Piton and the model's pooler support."""
    return tuple(sorted(_TASKS & model.pooler.get_supported_tasks()))


class PoolingRunner:
    """Runs a model's pooler after each step. A request that the pooler rejects fails alone."""

    def __init__(self, model: Any, adapting: Callable[[Any], AbstractContextManager[Any]]) -> None:
        """`adapting` gives the context in which the pooler computes with a LoRA adapter."""
        self._pooler, self._adapting = model.pooler, adapting
        # Caches a query's token embeddings, and scores documents against them.
        self.late_interaction = LateInteractionRunner(enable_flash=False)

    def admit(self, request: Request) -> None:
        """Let the pooler complete a new request's `PoolingParams`, and register the request."""
        params = request.pooling.params
        self._pooler.get_pooling_updates(params.task).apply(params)
        self.late_interaction.register_request(request.id, params)

    def pool(self, step: Step, hidden_states: HiddenStates) -> dict[str, Tensor]:
        """Return the pooler's output on the host, by id, for the requests that end in `step`."""
        by_adapter: dict[str | None, list[Span]] = defaultdict(list)
        for span in (span for span in step.spans if not span.request.failure):
            by_adapter[span.request.lora_request and span.request.lora_request.digest].append(span)
        outputs: dict[str, Tensor] = {}
        for digest, spans in by_adapter.items():
            with self._adapting(spans[0].request.lora_request) if digest else nullcontext():
                outputs |= self._pool_together(spans, hidden_states)
        return outputs

    def _pool_together(
        self, spans: Sequence[Span], hidden_states: HiddenStates
    ) -> dict[str, Tensor]:
        snapshots = [list(span.request.pooling.states.hidden_states_cache) for span in spans]
        try:
            return self._pool(spans, hidden_states)
        except Exception:
            outputs: dict[str, Tensor] = {}
            for span, snapshot in zip(spans, snapshots, strict=True):
                span.request.pooling.states.hidden_states_cache = snapshot
                outputs |= self._pool_one(span, hidden_states)
            return outputs

    def _pool_one(self, span: Span, hidden_states: HiddenStates) -> dict[str, Tensor]:
        try:
            return self._pool([span], hidden_states)
        except Exception as error:
            span.request.failure = Failure(f"The model cannot pool this request: {error}", True)
            return {}

    def _pool(self, spans: Sequence[Span], hidden_states: HiddenStates) -> dict[str, Tensor]:
        indices = [
            hidden_states.token_indices[span.first_index + offset]
            for span in spans
            for offset in range(len(span.tokens))
        ]
        ordered = torch.embedding(
            hidden_states.tensor, torch.tensor(indices, device=hidden_states.tensor.device)
        )
        metadata, request_ids = _metadata(spans, ordered.device), [s.request.id for s in spans]
        finished = metadata.get_pooling_cursor().get_finished_mask()
        outputs = self.late_interaction.postprocess_pooler_output(
            self._pooler(ordered, metadata), metadata.pooling_params, request_ids, finished
        )
        if isinstance(outputs, Tensor):
            outputs = outputs.cpu()
        by_request = zip(request_ids, outputs, finished, strict=True)
        # Copies, since serializing a view would send its whole storage.
        return {
            request_id: output.to("cpu", copy=True)
            for request_id, output, is_finished in by_request
            if is_finished and output is not None
        }


def _metadata(spans: Sequence[Span], device: torch.device) -> PoolingMetadata:
    requests = [span.request for span in spans]
    all_params, token_ids = [request.pooling.params for request in requests], None
    if any(params.requires_token_ids for params in all_params):
        prompts = [torch.tensor(request.tokens) for request in requests]
        token_ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True)
    prompt_lens = torch.tensor([request.num_prompt_tokens for request in requests])
    metadata = PoolingMetadata(
        prompt_lens, None, token_ids, all_params, [request.pooling.states for request in requests]
    )
    seq_lens = torch.tensor([span.positions.stop for span in spans])
    metadata.build_pooling_cursor(np.array([len(span.tokens) for span in spans]), seq_lens, device)
    return metadata
