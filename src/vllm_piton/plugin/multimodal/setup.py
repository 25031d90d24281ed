"""Prepares a stage for images and for positions on several axes."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase

from vllm_piton.attention_metadata.per_token import MRopePositionsBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.forward.model_call import TargetCall
from vllm_piton.plugin.layers.step_context import forward_pass_scratch
from vllm_piton.plugin.layers.vision import TOKEN_INDICES
from vllm_piton.plugin.multimodal.encoder import MultimodalEncoder
from vllm_piton.plugin.multimodal.merge_embeddings import EmbeddingMerger

# The most that any of the checked encoders merges into one token.
_PATCHES_PER_TOKEN = 16


def add_mrope_positions(stage: TargetCall, config: VllmConfig, room: BufferLimits) -> None:
    feed = MRopePositionsBuilder(config.model_config.mrope_num_dims, room)
    numbers = torch.arange(room.max_num_tokens, device=room.device)

    def arguments(token_ids: Tensor) -> dict[str, Any]:
        forward_pass_scratch()[TOKEN_INDICES] = numbers[: token_ids.shape[0]]
        return {"positions": feed.view(token_ids.shape[0])}

    stage.add_input(feed, arguments)


def add_multimodal_inputs(
    stage: TargetCall, config: VllmConfig, model: Any, ranks: Ranks, room: BufferLimits
) -> MultimodalEncoder:
    encoder = MultimodalEncoder(model, room.device, ranks.engine_peers, ranks.is_first_stage)
    if ranks.is_first_stage:
        overlay = EmbeddingMerger(config, model, room, encoder.cache)
        stage.add_input(overlay, overlay.model_kwargs)
    return encoder


def encoder_bytes(config: VllmConfig, model: Any) -> int:
    """For its results, and an estimate of its temporaries: to run it may take minutes on a CPU."""
    scheduling, inner = config.scheduler_config, set(model.get_language_model().modules())
    layers = (
        each for each in model.modules() if isinstance(each, LinearBase) and each not in inner
    )
    widest = max((each.output_size for each in layers), default=0)
    # Qwen3-VL's results are four times as wide as a row.
    results = (
        4 * (scheduling.encoder_cache_size or 0) * config.model_config.get_inputs_embeds_size()
    )
    patches = _PATCHES_PER_TOKEN * scheduling.max_num_encoder_input_tokens
    return (results + 3 * patches * widest) * dtype_of(config).itemsize
