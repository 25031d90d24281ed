"""Where vLLM's code for a model would not compute what transformers' does."""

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

_CORRECTED_SIGMOID = MappingProxyType({"topk_method": "noaux_tc", "scoring_func": "sigmoid"})
# By model type. Published checkpoints state these, but one that transformers has saved need not.
_IMPLIED = MappingProxyType(
    {
        "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
        "deepseek_v3": _CORRECTED_SIGMOID,
        "deepseek_v32": _CORRECTED_SIGMOID,
        "glm4_moe_lite": _CORRECTED_SIGMOID,
        "glm_moe_dsa": _CORRECTED_SIGMOID | {"indexer_rope_interleave": True},
    }
)
_WIDENED_WINDOWS = "cohere2", "cohere2_moe"
_ROBERTAS = "roberta", "xlm-roberta", "camembert"


def _state_implied(text: Any, model_type: str) -> None:
    implied: dict[str, Any] = dict(_IMPLIED.get(model_type, {}))
    if kinds := getattr(text, "indexer_types", None):
        implied["index_topk_pattern"] = "".join("F" if kind == "full" else "S" for kind in kinds)
    text.update({key: value for key, value in implied.items() if getattr(text, key, None) is None})
    # vLLM would choose among groups all the same.
    if model_type == "deepseek_v2" and text.topk_method == "greedy":
        text.update({"n_group": 1, "topk_group": 1})


def _leave_room_for_position_offset(model: ModelConfig) -> None:
    """RoBERTa's positions start after its padding id. vLLM's default length ignores that."""
    text = model.hf_text_config
    is_learned = getattr(text, "position_embedding_type", "absolute") == "absolute"
    if text.model_type in _ROBERTAS and is_learned and model.original_max_model_len in (None, -1):
        usable = text.max_position_embeddings - text.pad_token_id - 1
        model.max_model_len = min(model.max_model_len, usable)


def fix_model_config(config: VllmConfig) -> None:
    _leave_room_for_position_offset(config.model_config)
    text, drafting = config.model_config.hf_text_config, config.speculative_config
    _state_implied(text, text.model_type)
    if drafting and drafting.draft_model_config:
        own = drafting.draft_model_config.hf_text_config
        _state_implied(own, (text if drafting.method == "mtp" else own).model_type)
    # vLLM turns it on for this model. Piton sends the queries instead.
    if text.model_type == "glm_moe_dsa":
        config.parallel_config.dcp_q_replicate = False
    # vLLM has chosen it, for heads of two widths.
    is_triton = config.attention_config.backend is AttentionBackendEnum.TRITON_ATTN
    if is_triton and text.model_type.startswith("gemma4"):
        config.attention_config.backend = None


def mamba2_dt_limits(config: ModelConfig) -> tuple[float, float]:
    """Of Mamba 2, which vLLM leaves without any."""
    text = config.hf_text_config
    if text.model_type == "zamba2":
        return text.time_step_min, math.inf
    least, most = getattr(text, "time_step_limit", None) or (0, math.inf)
    return float(least), float(most)


def fix_sliding_window(config: ModelConfig, window: int) -> int:
    """Return a layer's sliding window without the token that vLLM's Cohere 2 models add to it."""
    text = config.hf_text_config
    return text.sliding_window if window and text.model_type in _WIDENED_WINDOWS else window


def _positions_of_patches(tower: Any, grids: Sequence[Sequence[int]]) -> Tensor:
    from vllm.model_executor.models.qwen3_vl import pos_embed_interpolate_native

    sizes = tower.num_grid_per_side, tower.spatial_merge_size, tower.dtype
    table = tower.pos_embed.weight
    return torch.cat([pos_embed_interpolate_native(table, t, h, w, *sizes) for t, h, w in grids])


def _logits_with_bias(model: Any, hidden_states: Tensor) -> Tensor:
    return model.logits_processor(model.lm_head, hidden_states, model.lm_head.bias)


def fix_model_layers(model: nn.Module, config: ModelConfig) -> None:
    """Before they have their weights."""
    for layer in model.modules():
        # vLLM makes its parameters in bfloat16, whatever the model's type.
        if isinstance(layer, XIELU):
            layer.to(config.dtype)
        # Qwen3-VL's takes Triton wherever that is installed beside a CUDA variable or driver.
        if type(layer).__name__ == "Qwen3_VisionTransformer":
            vars(layer)["fast_pos_embed_interpolate"] = partial(_positions_of_patches, layer)
        # vLLM loads the bias of its lm_head, and never adds it.
        if type(layer).__name__ == "PhiMoEForCausalLM":
            vars(layer)["compute_logits"] = partial(_logits_with_bias, layer)
