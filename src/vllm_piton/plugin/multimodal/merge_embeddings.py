"""Merges image embeddings and prompt embeddings into a step's `inputs_embeds`.

The graph looks up the text embeddings itself, and computes `text * text_mask + embeds`. Both
buffers are filled before a step that has such embeddings. A step without any pays only for that
multiply and add.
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
from vllm_piton.batch.request import PROMPT_EMBEDS
from vllm_piton.batch.staging_buffer import StepInput
from vllm_piton.batch.step import Span
from vllm_piton.devices.interface.copies import DeviceCopies
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.multimodal.prompt_embeds import EmbeddingChunk, local_rows, prompt_chunks


class EmbeddingMerger:
    """The `MetadataBuilder` that puts images and prompt embeddings in the place of tokens."""

    def __init__(
        self,
        config: VllmConfig,
        model: Any,
        limits: BufferLimits,
        encoder_cache: Mapping[str, Tensor],
        copies: DeviceCopies,
    ) -> None:
        self._model, self._encoder_cache, self._copies = model, encoder_cache, copies
        hidden_size, dtype = config.model_config.get_inputs_embeds_size(), dtype_of(config)
        self._embeds = torch.zeros(
            limits.max_num_tokens, hidden_size, dtype=dtype, device=limits.device
        )
        self._text_mask = self._embeds.new_ones(limits.max_num_tokens, 1)
        self._num_dirty_tokens, self._vocab_size = 0, config.model_config.get_vocab_size()
        # Qwen3-VL keeps DeepStack embeddings for its first layers, in buffers that must not move.
        if hasattr(model, "deepstack_input_embeds"):
            model._resize_deepstack_input_embeds(limits.max_num_tokens)

    def model_kwargs(self, token_ids: Tensor) -> dict[str, Any]:
        """Return `inputs_embeds` [num_tokens, hidden_size] and `input_ids` for the model's call."""
        num_tokens, text = token_ids.shape[0], self._model.embed_input_ids(token_ids)
        return {
            "inputs_embeds": text * self._text_mask[:num_tokens] + self._embeds[:num_tokens],
            "input_ids": token_ids if requires_raw_input_tokens(self._model) else None,
        }

    def inputs(self) -> list[StepInput]:
        """Return the buffers, for graph capture to treat as inputs."""
        return [self._embeds, self._text_mask]

    def fill(self, layout: TokenLayout) -> None:
        """Clear the last step's embeddings from the buffers, and write this step's."""
        if count := self._num_dirty_tokens:
            self._embeds[:count], self._text_mask[:count], self._num_dirty_tokens = 0, 1, 0
            if hasattr(self._model, "deepstack_input_embeds"):
                self._model._clear_deepstack_input_embeds(count)
        chunks = [
            chunk
            for span in layout.step.spans
            if span.request.mm_features or span.request.prompt_embeds
            for chunk in (*self._feature_chunks(span), *prompt_chunks(span))
        ]
        if images := [chunk for chunk in chunks if chunk.modality != PROMPT_EMBEDS]:
            self._merge_images(layout, images)
        if given := [chunk for chunk in chunks if chunk.modality == PROMPT_EMBEDS]:
            self._add_prompt_embeds(layout, given)

    def _feature_chunks(self, span: Span) -> Iterator[EmbeddingChunk]:
        for feature in span.request.mm_features:
            placeholder, embeds = feature.mm_position, self._encoder_cache.get(feature.identifier)
            start = max(span.first_position - placeholder.offset, 0)
            stop = min(span.positions.stop - placeholder.offset, placeholder.length)
            if start >= stop or span.request.failure:
                continue
            first, last = placeholder.get_embeds_indices_in_range(start, stop)
            if first < last:
                assert embeds is not None, "the scheduler has had it encoded"
                flags = (
                    [True] * (stop - start)
                    if placeholder.is_embed is None
                    else placeholder.is_embed[start:stop].tolist()
                )
                first_index = span.first_index + placeholder.offset + start - span.first_position
                yield EmbeddingChunk(
                    feature.modality,
                    [first_index + offset for offset, is_embed in enumerate(flags) if is_embed],
                    embeds[first:last],
                )

    def _add_prompt_embeds(self, layout: TokenLayout, chunks: list[EmbeddingChunk]) -> None:
        """Write embeddings as they are: the model may scale or split those of an image."""
        first, embeds, is_other = local_rows(layout, chunks)
        if count := len(embeds):
            embeds, is_other = self._copies.upload(embeds, is_other)
            self._embeds[first : first + count].add_(embeds)
            self._text_mask[first : first + count].mul_(is_other)
            self._num_dirty_tokens = max(self._num_dirty_tokens, first + count)

    def _merge_images(self, layout: TokenLayout, chunks: list[EmbeddingChunk]) -> None:
        device = self._embeds.device
        # An id beyond the vocabulary stands for a token that is still being sampled.
        tokens = [token % self._vocab_size for span in layout.step.spans for token in span.tokens]
        # Under context parallelism, this rank has only some of the step's tokens.
        local = {index: i for i, index in enumerate(layout.to_local(range(len(tokens)), -1))}
        is_image, parts = torch.zeros(layout.num_padded_tokens, dtype=torch.bool), []
        for modality, indices, embeds in chunks:
            if pairs := sorted((local[x], i) for i, x in enumerate(indices) if x in local):
                targets, sources = map(list, zip(*pairs, strict=True))
                is_image[targets] = True
                part = torch.embedding(embeds, torch.tensor(sources, device=device))
                extent = targets[0], targets[-1] + 1
                set_mm_embedding_modality(
                    part, modality, (*extent, is_image[slice(*extent)].clone())
                )
                parts.append((targets[0], part))
        # Only the result's image tokens are kept, so collectives are skipped: the text embedding's
        # could wait for a rank that has no image.
        with ops.use_kernels(ops.with_dummy_collectives(ops.current_kernels())):
            merged = self._model.embed_input_ids(
                torch.tensor(layout.to_local(tokens, 0), device=device),
                multimodal_embeddings=[part for _, part in sorted(parts, key=lambda pair: pair[0])],
                is_multimodal=is_image.to(device),
            )
        count = layout.num_padded_tokens
        self._text_mask[:count].copy_((~is_image[:, None]).to(merged.dtype))
        self._embeds[:count] = merged * (1 - self._text_mask[:count])
        self._num_dirty_tokens = count
