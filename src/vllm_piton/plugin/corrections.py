"""Where vLLM's code for a model would compute something else than transformers' does."""

import math
from types import MappingProxyType
from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.activation import XIELU
from vllm.v1.attention.backends.registry import AttentionBackendEnum

_CORRECTED_SIGMOID = MappingProxyType({"topk_method": "noaux_tc", "scoring_func": "sigmoid"})
# By model type. The published checkpoints state these, but one that transformers has saved need not.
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


def correct_configuration(config: VllmConfig) -> None:
    text = config.model_config.hf_text_config
    implied: dict[str, Any] = dict(_IMPLIED.get(text.model_type, {}))
    if kinds := getattr(text, "indexer_types", None):
        implied["index_topk_pattern"] = "".join("F" if kind == "full" else "S" for kind in kinds)
    text.update({key: value for key, value in implied.items() if getattr(text, key, None) is None})
    # vLLM would choose among groups all the same.
    if text.model_type == "deepseek_v2" and text.topk_method == "greedy":
        text.update({"n_group": 1, "topk_group": 1})
    # vLLM turns it on for this model. Piton sends the queries instead.
    if text.model_type == "glm_moe_dsa":
        config.parallel_config.dcp_q_replicate = False
    # vLLM has chosen it, for heads of two widths.
    is_triton = config.attention_config.backend is AttentionBackendEnum.TRITON_ATTN
    if is_triton and text.model_type.startswith("gemma4"):
        config.attention_config.backend = None


def step_size_limits(config: ModelConfig) -> tuple[float, float]:
    """Of Mamba 2, which vLLM leaves without any."""
    text = config.hf_text_config
    if text.model_type == "zamba2":
        return text.time_step_min, math.inf
    least, most = getattr(text, "time_step_limit", None) or (0, math.inf)
    return float(least), float(most)


def correct_layers(model: nn.Module, config: ModelConfig) -> None:
    """Before they have their weights."""
    text = config.hf_text_config
    for layer in model.modules():
        # vLLM makes its parameters in bfloat16, whatever the model's type.
        if isinstance(layer, XIELU):
            layer.to(config.dtype)
        # vLLM adds a token to these.
        impl: Any = getattr(layer, "impl", None)
        if text.model_type in _WIDENED_WINDOWS and getattr(impl, "window", 0):
            impl.window = text.sliding_window
