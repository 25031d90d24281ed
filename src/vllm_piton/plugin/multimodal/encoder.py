"""Runs a multimodal model's vision encoder on a step's images, and keeps the encoder cache."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_piton.batch.request import PROMPT_EMBEDS, Failure, MropePositions, Request
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.forward.request_table import RequestTable
from vllm_piton.plugin.layers.rope_tables import max_mrope_positions

# An input's identifier, with an adapter's digest if that changes the encoder.
_Key = str | tuple[str, str]


def _identifier_of(key: _Key) -> str:
    return key if isinstance(key, str) else key[0]


def _failure(error: Exception, modality: str = "image") -> Failure:
    logger.debug("The encoder has failed on an input.", exc_info=error)
    return Failure(
        f"The model cannot read this request's {modality}: {error}"[:500], is_client_error=True
    )


def _checked_prompt_embeds(embeds: Any) -> Tensor:
    """Return a copy of a chat's prompt embeddings, whose width and dtype vLLM has checked."""
    if not embeds.isfinite().all():
        raise ValueError(f"a value is NaN or infinite in the model's {embeds.dtype}")
    return embeds.clone()


def _needed_features(
    request: Request, scheduled: SchedulerOutput, is_cross_attended: bool
) -> Iterator[MultiModalFeatureSpec]:
    """Yield the images that the scheduler wants encoded, and those that overlap the step.

    The scheduler counts an image as cached even if encoding failed, or the weights were reloaded.
    """
    end = request.num_computed_tokens + scheduled.num_scheduled_tokens[request.id]
    scheduled_indices = scheduled.scheduled_encoder_inputs.get(request.id, ())
    for index, feature in enumerate(request.mm_features):
        placeholder = feature.mm_position
        is_in_step = (
            placeholder.offset < end
            and request.num_computed_tokens < placeholder.offset + placeholder.length
        )
        if is_cross_attended:
            is_in_step = not request.num_computed_tokens
        if index in scheduled_indices or (is_in_step and not request.failure):
            yield feature


class MultimodalEncoder:
    """Encodes images before a step. An image that cannot be encoded fails only its own requests."""

    def __init__(
        self, model: Any, device: torch.device, peers: Peers, encodes: bool, is_cross_attended: bool
    ) -> None:
        """Only the first PP stage `encodes`, but all `peers` learn which requests have failed.

        An output that `is_cross_attended` is needed only before its request's first step.
        """
        self._model, self._device, self._peers, self._encodes = model, device, peers, encodes
        self._is_cross_attended = is_cross_attended
        self._max_mrope_positions = max_mrope_positions(model)
        # Each image's embeddings [num_embeds, hidden_size] by `_key`, until vLLM frees them.
        # Prompt embeddings stay on the host.
        self.cache: dict[Any, Tensor] = {}
        # The keys in the first stage's cache. Every rank knows them.
        self._encoded: set[_Key] = set()
        # Set if LoRA adapters change the encoder. It gives the context in which one applies.
        self.adapting: Callable[[Any], AbstractContextManager[None]] | None = None

    def admit(self, request: Request) -> None:
        """Compute a new request's M-RoPE positions, if it has images and the model uses M-RoPE."""
        features = [x for x in request.mm_features if x.modality != PROMPT_EMBEDS]
        if not features or not hasattr(self._model, "get_mrope_input_positions"):
            return
        try:
            prompt = request.tokens[: request.num_prompt_tokens].tolist()
            positions, delta = self._model.get_mrope_input_positions(prompt, features)
            self._set_mrope_positions(request, positions, int(delta))
        except Exception as error:
            request.failure = _failure(error)

    def _set_mrope_positions(self, request: Request, positions: Tensor, delta: int) -> None:
        """Set a request's M-RoPE positions. Raise if they exceed the table, as a video's may."""
        limit = self._max_mrope_positions
        # Even a failed request's prompt is computed, and other requests may share its first blocks.
        clamped = positions.clamp(0, limit - 1) if limit else positions
        request.mrope_positions = MropePositions(clamped.tolist(), delta)
        if limit and (not torch.equal(clamped, positions) or request.max_seq_len + delta > limit):
            raise ValueError(f"its M-RoPE positions go beyond the model's {limit}")

    def update(
        self,
        scheduled: SchedulerOutput,
        requests: RequestTable,
        run_encoder: Callable[[Callable[[], Any]], Any],
    ) -> None:
        """Free the cache entries that the scheduler names, and encode the step's missing images.

        All ranks of the engine must call this together.
        """
        freed = set(scheduled.free_encoder_mm_hashes)
        for key in [x for x in self._encoded if _identifier_of(x) in freed] if freed else ():
            self.cache.pop(key, None)
            self._encoded.discard(key)
        for request_id, updates in scheduled.encoder_input_updates.items():
            features = requests[request_id].mm_features
            for index, data in updates.items():
                features[index] = replace(features[index], data=data)

        missing = [
            (requests[request_id], feature)
            for request_id in scheduled.num_scheduled_tokens
            for feature in _needed_features(
                requests[request_id], scheduled, self._is_cross_attended
            )
            if self._key(requests[request_id], feature) not in self._encoded
        ]
        if not missing:
            return
        by_rank = self._peers.all_gather_object(run_encoder(lambda: self._encode_all(missing)))
        failures = {key: failure for of_rank in by_rank for key, failure in of_rank.items()}
        self._encoded |= {self._key(*x) for x in missing} - failures.keys()
        for request, feature in missing:
            request.failure = failures.get(self._key(request, feature), request.failure)

    def output_of(self, request: Request) -> Tensor:
        """Return the encoder's output [num_embeds, hidden_size] for all of a request's inputs."""
        return torch.cat([self.cache[self._key(request, x)] for x in request.mm_features])

    def adapted_for(self, request: Request) -> AbstractContextManager[None]:
        """Return the context in which the request's adapter applies, if it changes the encoder."""
        adapter = request.lora_request
        return self.adapting(adapter) if self.adapting and adapter else nullcontext()

    def clear(self) -> None:
        """Empty the encoder cache."""
        self.cache.clear()
        self._encoded.clear()

    def _key(self, request: Request, feature: MultiModalFeatureSpec) -> _Key:
        adapter = request.lora_request
        return (
            (feature.identifier, adapter.digest)
            if self.adapting and adapter
            else feature.identifier
        )

    def _encode_all(
        self, missing: list[tuple[Request, MultiModalFeatureSpec]]
    ) -> dict[_Key, Failure]:
        """Encode one image at a time, so that none fails or changes another. Return failures."""
        failures: dict[_Key, Failure] = {}
        for request, feature in missing if self._encodes else ():
            key = self._key(request, feature)
            try:
                if key not in self.cache:
                    with self.adapted_for(request):
                        self.cache[key] = self._encode(feature)
                    failures.pop(key, None)
            except Exception as error:
                failures[key] = _failure(error, feature.modality)
        return failures

    def _encode(self, feature: MultiModalFeatureSpec) -> Tensor:
        if feature.data is None:
            raise ValueError("its content is no longer cached")
        if feature.modality == PROMPT_EMBEDS:
            return _checked_prompt_embeds(feature.data["embedding"].data)
        ((_, _, kwargs),) = group_and_batch_mm_kwargs(
            [(feature.modality, feature.data)], device=self._device
        )
        (embeddings,) = self._model.embed_multimodal(**kwargs)
        if len(embeddings) != (num_embeds := feature.mm_position.get_num_embeds()):
            raise ValueError(
                f"it has {len(embeddings)} embeddings, but the prompt has {num_embeds} placeholders"
            )
        return embeddings
