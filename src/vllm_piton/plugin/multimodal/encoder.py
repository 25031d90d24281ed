"""Runs a model's encoder on a step's images, and keeps the results for as long as vLLM says."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_piton.batch.request import Failure, MropePositions, Request
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.forward.request_table import RequestTable
from vllm_piton.plugin.layers.rope_tables import max_mrope_positions


def _failure(error: Exception) -> Failure:
    logger.debug("An image has failed.", exc_info=error)
    return Failure(
        f"The model cannot read this request's image: {error}"[:500], is_client_error=True
    )


def _needed(request: Request, scheduled: SchedulerOutput) -> Iterator[MultiModalFeatureSpec]:
    """The scheduler takes an image for encoded even if that has failed, or the model is new."""
    end = request.num_computed_tokens + scheduled.num_scheduled_tokens[request.id]
    asked = scheduled.scheduled_encoder_inputs.get(request.id, ())
    for index, image in enumerate(request.mm_features):
        place = image.mm_position
        is_in_step = (
            place.offset < end and request.num_computed_tokens < place.offset + place.length
        )
        if index in asked or (is_in_step and not request.failure):
            yield image


class MultimodalEncoder:
    def __init__(self, model: Any, device: torch.device, engine: Peers, encodes: bool) -> None:
        """Only the first stage `encodes`, but every rank must know which requests have failed."""
        self._model, self._device, self._engine, self._encodes = model, device, engine, encodes
        self._mrope_limit = max_mrope_positions(model)
        self.cache: dict[str, Tensor] = {}
        # Those that the first stage has.
        self._encoded: set[str] = set()

    def admit(self, request: Request) -> None:
        if not request.mm_features or not hasattr(self._model, "get_mrope_input_positions"):
            return
        try:
            prompt = request.tokens[: request.num_prompt_tokens].tolist()
            positions, shift = self._model.get_mrope_input_positions(prompt, request.mm_features)
            self._place(request, positions, int(shift))
        except Exception as error:
            request.failure = _failure(error)

    def _place(self, request: Request, positions: Tensor, shift: int) -> None:
        """A client sets a video's frame rate, and with it how far the M-RoPE positions go."""
        limit = self._mrope_limit
        # Even a failed request's prompt is computed, and other requests may share its first blocks.
        within = positions.clamp(0, limit - 1) if limit else positions
        request.mrope_positions = MropePositions(within.tolist(), shift)
        if limit and (not torch.equal(within, positions) or request.max_seq_len + shift > limit):
            raise ValueError(f"its M-RoPE positions go beyond the model's {limit}")

    def update(self, scheduled: SchedulerOutput, requests: RequestTable) -> None:
        for name in scheduled.free_encoder_mm_hashes:
            self.cache.pop(name, None)
            self._encoded.discard(name)
        for name, updates in scheduled.encoder_input_updates.items():
            images = requests[name].mm_features
            for index, data in updates.items():
                images[index] = replace(images[index], data=data)

        missing = [
            (requests[name], image)
            for name in scheduled.num_scheduled_tokens
            for image in _needed(requests[name], scheduled)
            if image.identifier not in self._encoded
        ]
        if not missing:
            return
        gathered = self._engine.all_gather_object(self._encode_all([image for _, image in missing]))
        failures = {name: failure for own in gathered for name, failure in own.items()}
        self._encoded |= {image.identifier for _, image in missing} - failures.keys()
        for request, image in missing:
            request.failure = failures.get(image.identifier, request.failure)

    def clear(self) -> None:
        self.cache.clear()
        self._encoded.clear()

    def _encode_all(self, images: list[MultiModalFeatureSpec]) -> dict[str, Failure]:
        """One by one, so that an image neither fails nor changes another."""
        failures: dict[str, Failure] = {}
        for image in images if self._encodes else ():
            try:
                if image.identifier not in self.cache:
                    self.cache[image.identifier] = self._encode(image)
                    failures.pop(image.identifier, None)
            except Exception as error:
                failures[image.identifier] = _failure(error)
        return failures

    def _encode(self, image: MultiModalFeatureSpec) -> Tensor:
        if image.data is None:
            raise ValueError("its content is no longer cached")
        ((_, _, given),) = group_and_batch_mm_kwargs(
            [(image.modality, image.data)], device=self._device
        )
        (result,) = self._model.embed_multimodal(**given)
        if len(result) != (places := image.mm_position.get_num_embeds()):
            raise ValueError(f"it makes {len(result)} tokens, but the prompt has room for {places}")
        return result
