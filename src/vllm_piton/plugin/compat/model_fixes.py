"""Fixes for vLLM models that would otherwise not compute what transformers computes."""

import math
from collections.abc import Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.activation import XIELU
from vllm.v1.attention.backends.registry import AttentionBackendEnum

_NOAUX_TC_ROUTING = MappingProxyType({"topk_method": "noaux_tc", "scoring_func": "sigmoid"})
# By model type, the config keys that transformers hard-codes and vLLM reads. Published checkpoints
# have these keys, but one that transformers has saved need not.
_IMPLIED_KEYS = MappingProxyType(
    {
        "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
        "deepseek_v3": _NOAUX_TC_ROUTING,
        "deepseek_v32": _NOAUX_TC_ROUTING,
        "glm4_moe_lite": _NOAUX_TC_ROUTING,
        "glm_moe_dsa": _NOAUX_TC_ROUTING | {"indexer_rope_interleave": True},
    }
)
_COHERE2_TYPES = "cohere2", "cohere2_moe"
_ROBERTA_TYPES = "roberta", "xlm-roberta", "camembert"


def _add_implied_keys(hf_config: Any, model_type: str) -> None:
    implied: dict[str, Any] = dict(_IMPLIED_KEYS.get(model_type, {}))
    if indexer_types := getattr(hf_config, "indexer_types", None):
        implied["index_topk_pattern"] = "".join("F" if x == "full" else "S" for x in indexer_types)
    hf_config.update(
        {key: x for key, x in implied.items() if getattr(hf_config, key, None) is None}
    )
    # vLLM would use grouped top-k routing even here.
    if model_type == "deepseek_v2" and hf_config.topk_method == "greedy":
        hf_config.update({"n_group": 1, "topk_group": 1})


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
    hf_config, speculative = config.model_config.hf_text_config, config.speculative_config
    _add_implied_keys(hf_config, hf_config.model_type)
    if speculative and speculative.draft_model_config:
        draft_config = speculative.draft_model_config.hf_text_config
        model_type = (hf_config if speculative.method == "mtp" else draft_config).model_type
        _add_implied_keys(draft_config, model_type)
    # vLLM turns this on for the model. Piton's DCP all-gathers the queries instead.
    if hf_config.model_type == "glm_moe_dsa":
        config.parallel_config.dcp_q_replicate = False
    # vLLM, not the user, has chosen Triton, because Gemma 4 has two head sizes.
    is_triton = config.attention_config.backend is AttentionBackendEnum.TRITON_ATTN
    if is_triton and hf_config.model_type.startswith("gemma4"):
        config.attention_config.backend = None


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


def fix_model_layers(model: nn.Module, config: ModelConfig) -> None:
    """Correct, in place, the layers of a model that is built but has no weights loaded yet."""
    for layer in model.modules():
        # vLLM makes its parameters in bfloat16, whatever the model's dtype.
        if isinstance(layer, XIELU):
            layer.to(config.dtype)
        # vLLM calls a Triton kernel if Triton is installed beside a CUDA variable or driver.
        if type(layer).__name__ == "Qwen3_VisionTransformer":
            vars(layer)["fast_pos_embed_interpolate"] = partial(_interpolate_pos_embed, layer)
        # vLLM loads the bias of its lm_head, and never adds it.
        if type(layer).__name__ == "PhiMoEForCausalLM":
            vars(layer)["compute_logits"] = partial(_logits_with_bias, layer)
