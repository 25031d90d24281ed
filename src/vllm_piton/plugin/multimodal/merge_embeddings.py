"""Puts images among a step's rows.

The plan looks up the text's embeddings itself. For a step with images, the model merges all the
rows beforehand, and those take their place. So a step without any pays for two sums.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.multimodal.utils import set_mm_embedding_modality

from vllm_piton import ops
from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.step import Span
from vllm_piton.plugin.config.preflight import dtype_of


class EmbeddingMerger:
    def __init__(
        self, config: VllmConfig, model: Any, room: BufferLimits, encoded: Mapping[str, Tensor]
    ) -> None:
        self._model, self._encoded = model, encoded
        width, dtype = config.model_config.get_inputs_embeds_size(), dtype_of(config)
        self._merged = torch.zeros(room.max_num_tokens, width, dtype=dtype, device=room.device)
        self._share_of_text = self._merged.new_ones(room.max_num_tokens, 1)
        self._rows_in_use = 0
        # Qwen3-VL keeps further rows for its first layers, where the plan must find them.
        if hasattr(model, "deepstack_input_embeds"):
            model._resize_deepstack_input_embeds(room.max_num_tokens)

    def model_kwargs(self, token_ids: Tensor) -> dict[str, Any]:
        rows, text = token_ids.shape[0], self._model.embed_input_ids(token_ids)
        return {
            "inputs_embeds": text * self._share_of_text[:rows] + self._merged[:rows],
            "input_ids": token_ids if requires_raw_input_tokens(self._model) else None,
        }

    def tensors(self) -> list[Tensor]:
        return [self._merged, self._share_of_text]

    def fill(self, deal: TokenLayout) -> None:
        if rows := self._rows_in_use:
            self._merged[:rows], self._share_of_text[:rows], self._rows_in_use = 0, 1, 0
            if hasattr(self._model, "deepstack_input_embeds"):
                self._model._clear_deepstack_input_embeds(rows)
        pieces = [
            piece
            for span in deal.step.spans
            if span.request.mm_features
            for piece in self._pieces(span)
        ]
        if pieces:
            self._merge(deal, pieces)

    def _pieces(self, span: Span) -> Iterator[tuple[str, list[int], Tensor]]:
        """Of each image within the span: its kind, its rows of the step, and its embeddings."""
        for image in span.request.mm_features:
            place, whole = image.mm_position, self._encoded.get(image.identifier)
            start = max(span.first_position - place.offset, 0)
            stop = min(span.positions.stop - place.offset, place.length)
            if start >= stop or span.request.failure:
                continue
            first, last = place.get_embeds_indices_in_range(start, stop)
            if first < last:
                assert whole is not None, "the scheduler has had it encoded"
                marks = (
                    [True] * (stop - start)
                    if place.is_embed is None
                    else place.is_embed[start:stop].tolist()
                )
                row = span.first_index + place.offset + start - span.first_position
                yield (
                    image.modality,
                    [row + at for at, is_own in enumerate(marks) if is_own],
                    whole[first:last],
                )

    def _merge(self, deal: TokenLayout, pieces: list[tuple[str, list[int], Tensor]]) -> None:
        device = self._merged.device
        tokens = [token for span in deal.step.spans for token in span.tokens]
        local = {row: at for at, row in enumerate(deal.to_local(range(len(tokens)), -1))}
        is_image, parts = torch.zeros(deal.num_padded_tokens, dtype=torch.bool), []
        for modality, rows, embeddings in pieces:
            if own := sorted((local[row], at) for at, row in enumerate(rows) if row in local):
                places, picks = map(list, zip(*own, strict=True))
                is_image[places] = True
                part = torch.embedding(embeddings, torch.tensor(picks, device=device))
                extent = places[0], places[-1] + 1
                set_mm_embedding_modality(
                    part, modality, (*extent, is_image[slice(*extent)].clone())
                )
                parts.append((places[0], part))
        # Only its rows of images are kept. Those of text may need ranks that have no image.
        with ops.use_kernels(ops.with_dummy_collectives(ops.current_kernels())):
            merged = self._model.embed_input_ids(
                torch.tensor(deal.to_local(tokens, 0), device=device),
                multimodal_embeddings=[part for _, part in sorted(parts, key=lambda each: each[0])],
                is_multimodal=is_image.to(device),
            )
        self._share_of_text[: deal.num_padded_tokens].copy_((~is_image[:, None]).to(merged.dtype))
        self._merged[: deal.num_padded_tokens] = merged * (
            1 - self._share_of_text[: deal.num_padded_tokens]
        )
        self._rows_in_use = deal.num_padded_tokens
