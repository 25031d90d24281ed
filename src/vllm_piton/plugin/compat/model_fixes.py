"""Fixes for vLLM models that would otherwise not compute what transformers computes."""

import math
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.activation import XIELU
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_piton import ops
from vllm_piton.plugin.compat.saved_layouts import add_implied_keys
from vllm_piton.plugin.compat.short_drafter import keep_target_length

_COHERE2_TYPES = "cohere2", "cohere2_moe"
_ROBERTA_TYPES = "roberta", "xlm-roberta", "camembert"


def _limit_roberta_length(model: ModelConfig) -> None:
    """Shorten RoBERTa's default `max_model_len`, as its positions start after the padding id."""
    hf_config = model.hf_text_config
    is_learned = getattr(hf_config, "position_embedding_type", "absolute") == "absolute"
    is_default_length = model.original_max_model_len in (None, -1)
    if hf_config.model_type in _ROBERTA_TYPES and is_learned and is_default_length:
        num_positions = hf_config.max_position_embeddings - hf_config.pad_token_id - 1
        model.max_model_len = min(model.max_model_len, num_positions)


def fix_model_config(config: VllmConfig) -> None:
    """Correct, in place, the configs of the target and draft models before they are built."""
    _limit_roberta_length(config.model_config)
    keep_target_length(config)
    hf_config, speculative = config.model_config.hf_text_config, config.speculative_config
    add_implied_keys(hf_config, hf_config.model_type)
    if speculative and speculative.draft_model_config:
        draft_config = speculative.draft_model_config.hf_text_config
        model_type = (hf_config if speculative.method == "mtp" else draft_config).model_type
        add_implied_keys(draft_config, model_type)
    # vLLM turns this on for the model. Piton's DCP all-gathers the queries instead.
    if hf_config.model_type == "glm_moe_dsa":
        config.parallel_config.dcp_q_replicate = False
    # vLLM, not the user, has chosen Triton, because Gemma 4 has two head sizes.
    is_triton = config.attention_config.backend is AttentionBackendEnum.TRITON_ATTN
    if is_triton and hf_config.model_type.startswith("gemma4"):
        config.attention_config.backend = None
    # Unless a backend is named, vLLM chooses a GPU's for values that are narrower than the keys.
    if hf_config.model_type.startswith("mimo_v2") and not config.attention_config.backend:
        config.attention_config.backend = AttentionBackendEnum.CUSTOM


def mamba2_dt_limits(config: ModelConfig) -> tuple[float, float]:
    """Return the (min, max) that Mamba 2's time step `dt` is clamped to. vLLM never clamps it."""
    hf_config = config.hf_text_config
    if hf_config.model_type == "zamba2":
        return hf_config.time_step_min, math.inf
    dt_min, dt_max = getattr(hf_config, "time_step_limit", None) or (0, math.inf)
    return float(dt_min), float(dt_max)


def fix_sliding_window(config: ModelConfig, window: int) -> int:
    """Return a layer's sliding window without the token that vLLM's Cohere 2 models add to it."""
    hf_config = config.hf_text_config
    return hf_config.sliding_window if window and hf_config.model_type in _COHERE2_TYPES else window


def _interpolate_pos_embed(tower: Any, grids: Sequence[Sequence[int]]) -> Tensor:
    from vllm.model_executor.models.qwen3_vl import pos_embed_interpolate_native

    sizes = tower.num_grid_per_side, tower.spatial_merge_size, tower.dtype
    table = tower.pos_embed.weight
    return torch.cat([pos_embed_interpolate_native(table, t, h, w, *sizes) for t, h, w in grids])


def _logits_with_bias(model: Any, hidden_states: Tensor) -> Tensor:
    return model.logits_processor(model.lm_head, hidden_states, model.lm_head.bias)


def _normed_attention(layer: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    sizes = layer.q_size, layer.kv_size, layer.kv_size
    query, key, value = layer.qkv_proj(hidden_states)[0].split(sizes, dim=-1)
    query, key = (
        ops.rms_norm(x, norm.weight, norm.variance_epsilon)
        for x, norm in ((query, layer.q_norm), (key, layer.k_norm))
    )
    return layer.o_proj(layer.attn(*layer.rotary_emb(positions, query, key), value))[0]


def _with_per_layer_inputs(model: Any, input_ids: Tensor, positions: Tensor, **_: Any) -> Tensor:
    per_layer = model.model.get_per_layer_input_embeddings(input_ids)
    per_layer = per_layer.unflatten(1, (model.config.num_hidden_layers, -1))
    return model.model(input_ids, positions, per_layer_inputs=per_layer)


def _normalized(layer: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
    size = embeddings.shape[-1]
    return ops.rms_norm(embeddings, None, 1e-6 / size) * size**-0.5


def _tie_to_vocab_layers(model: nn.Module) -> None:
    """Replace each `nn.Embedding` that an lm_head is tied to, so that both can be packed."""
    lm_heads = {x.weight: x for x in model.modules() if isinstance(x, ParallelLMHead)}
    for parent in list(model.modules()):
        for name, table in parent.named_children():
            if type(table) is nn.Embedding and (lm_head := lm_heads.get(table.weight)):
                with table.weight.device:
                    embedding_class: Any = VocabParallelEmbedding
                    layer = embedding_class(*table.weight.shape, table.weight.dtype)
                setattr(parent, name, layer)
                lm_head.tie_weights(layer)


def fix_model_layers(model: nn.Module, config: ModelConfig) -> None:
    """Correct, in place, the layers of a model that is built but has no weights loaded yet."""
    _tie_to_vocab_layers(model)
    layer: Any
    for layer in model.modules():
        # vLLM makes its parameters in bfloat16, whatever the model's dtype.
        if isinstance(layer, XIELU):
            layer.to(config.dtype)
        # vLLM calls a Triton kernel if Triton is installed beside a CUDA variable or driver.
        if type(layer).__name__ == "Qwen3_VisionTransformer":
            vars(layer)["fast_pos_embed_interpolate"] = partial(_interpolate_pos_embed, layer)
        # vLLM would load the experts into parameters that only its own MXFP4 method creates.
        if type(layer).__name__ == "GptOssModel":
            vars(layer)["config"] = float_config = copy(layer.config)
            vars(float_config).pop("quantization_config", None)
        # vLLM's norm of the queries and keys is no operator that a device has a kernel for.
        if type(layer).__name__ == "MiniMaxM2Attention" and layer.q_norm.tp_world == 1:
            vars(layer)["forward"] = partial(_normed_attention, layer)
        # vLLM drops this bias without a word. `with_vllm_names` names it after the gate.
        if type(layer).__name__ == "LagunaMoE":
            bias = layer.experts.routed_experts.e_score_correction_bias
            layer.gate.e_score_correction_bias = bias
        # vLLM looks up the per-layer embeddings only in its multimodal model.
        if type(layer).__name__ == "Gemma3nForCausalLM":
            vars(layer)["forward"] = partial(_with_per_layer_inputs, layer)
        # vLLM leaves out the projection's scale, which the norm after it cancels but for epsilon.
        if type(layer).__name__ == "Gemma3nSelfDecoder":
            layer.per_layer_projection_norm.variance_epsilon *= layer.config.hidden_size
        # vLLM takes it for granted that the embeddings have the length 1.
        if type(layer).__name__ == "DoryBackbone":
            layer.embeddings.register_forward_hook(_normalized)
        # vLLM loads the bias of its lm_head, and never adds it.
        if type(layer).__name__ == "PhiMoEForCausalLM":
            vars(layer)["compute_logits"] = partial(_logits_with_bias, layer)
