"""Runs a model's encoder on a step's images, and keeps the results for as long as vLLM says."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_piton.batch.request import Axes, Failure, Request
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.logs import logger
from vllm_piton.plugin.requests import Requests


def _failure(error: Exception) -> Failure:
    logger.debug("An image has failed.", exc_info=error)
    return Failure(f"The model cannot read this request's image: {error}"[:500], by_client=True)


class Encoder:
    def __init__(self, model: Any, device: torch.device, engine: Peers, encodes: bool) -> None:
        """Only the first stage `encodes`, but every rank must know which requests have failed."""
        self._model, self._device, self._engine, self._encodes = model, device, engine, encodes
        self.results: dict[str, Tensor] = {}
        self._failures: dict[str, Failure] = {}

    def admit(self, request: Request) -> None:
        if not request.images or not hasattr(self._model, "get_mrope_input_positions"):
            return
        try:
            prompt = request.tokens[: request.prompt_length].tolist()
            positions, shift = self._model.get_mrope_input_positions(prompt, request.images)
            request.axes = Axes(positions.tolist(), int(shift))
        except Exception as error:
            request.failure = _failure(error)

    def update(self, scheduled: SchedulerOutput, requests: Requests) -> None:
        for name in scheduled.free_encoder_mm_hashes:
            self.results.pop(name, None)
            self._failures.pop(name, None)
        for name, updates in scheduled.encoder_input_updates.items():
            images = requests[name].images
            for index, data in updates.items():
                images[index] = replace(images[index], data=data)

        if wanted := scheduled.scheduled_encoder_inputs:
            images = [requests[name].images[at] for name, own in wanted.items() for at in own]
            for failures in self._engine.gathered(self._encode_all(images)):
                self._failures |= failures
        for request in (
            requests[name] for name in scheduled.num_scheduled_tokens if self._failures
        ):
            own = (self._failures.get(image.identifier) for image in request.images)
            request.failure = next(filter(None, own), request.failure)

    def clear(self) -> None:
        self.results.clear()
        self._failures.clear()

    def _encode_all(self, images: list[MultiModalFeatureSpec]) -> dict[str, Failure]:
        """One by one, so that an image neither fails nor changes another."""
        failures = {}
        for image in images if self._encodes else ():
            try:
                if image.identifier not in self.results:
                    self.results[image.identifier] = self._encode(image)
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
