"""Adds images, prompt embeddings and M-RoPE positions to a model's inputs. Sizes the encoder."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase

from vllm_piton.attention_metadata.per_token import MRopePositionsBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.devices.interface.copies import DeviceCopies
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.forward.model_call import TargetCall
from vllm_piton.plugin.layers.step_context import forward_pass_scratch
from vllm_piton.plugin.layers.vision import TOKEN_INDICES
from vllm_piton.plugin.multimodal.encoder import MultimodalEncoder
from vllm_piton.plugin.multimodal.merge_embeddings import EmbeddingMerger

# The most patches that any of the checked vision encoders merges into one token.
_PATCHES_PER_TOKEN = 16


def add_mrope_positions(call: TargetCall, config: VllmConfig, limits: BufferLimits) -> None:
    """Make `call` give the model M-RoPE positions [num_axes, num_tokens] in place of plain ones."""
    builder = MRopePositionsBuilder(config.model_config.mrope_num_dims, limits)
    token_indices = torch.arange(limits.max_num_tokens, device=limits.device)

    def model_kwargs(token_ids: Tensor) -> dict[str, Any]:
        forward_pass_scratch()[TOKEN_INDICES] = token_indices[: token_ids.shape[0]]
        return {"positions": builder.view(token_ids.shape[0])}

    call.add_input(builder, model_kwargs)


def add_input_embeddings(
    call: TargetCall,
    config: VllmConfig,
    model: Any,
    ranks: Ranks,
    limits: BufferLimits,
    copies: DeviceCopies,
) -> MultimodalEncoder | None:
    """Make `call` merge images and prompt embeddings on the first PP stage, if the engine has any.

    Returns the encoder of a multimodal model.
    """
    model_config, encoder = config.model_config, None
    is_cross_attended = model_config.is_encoder_decoder
    if model_config.supports_multimodal_inputs:
        encoder = MultimodalEncoder(
            model, limits.device, ranks.engine_peers, ranks.is_first_stage, is_cross_attended
        )
    has_embeddings = encoder or model_config.enable_prompt_embeds
    if has_embeddings and ranks.is_first_stage and not is_cross_attended:
        merger = EmbeddingMerger(config, model, limits, encoder.cache if encoder else {}, copies)
        call.add_input(merger, merger.model_kwargs)
    return encoder


def encoder_bytes(config: VllmConfig, model: Any) -> int:
    """Estimate the memory for the encoder cache and the vision encoder's activations.

    The encoder is not profiled, since that may take minutes on a CPU.
    """
    scheduling, text_modules = config.scheduler_config, set(model.get_language_model().modules())
    linears = (
        module
        for module in model.modules()
        if isinstance(module, LinearBase) and module not in text_modules
    )
    max_output_size = max((linear.output_size for linear in linears), default=0)
    # With DeepStack, Qwen3-VL's encoder outputs are four times the hidden size.
    cache_size = (
        4 * (scheduling.encoder_cache_size or 0) * config.model_config.get_inputs_embeds_size()
    )
    num_patches = _PATCHES_PER_TOKEN * scheduling.max_num_encoder_input_tokens
    return (cache_size + 3 * num_patches * max_output_size) * dtype_of(config).itemsize
