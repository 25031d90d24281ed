"""Reads checkpoints as transformers saves them, where vLLM knows only their published layout.

A model that was fine-tuned or merged has been saved by transformers, which spells some config keys
and tensor names in its own way.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from vllm_piton.quant.safetensors_reader import TensorInfo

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
        "qwen3_vl_moe_text": {"norm_topk_prob": True},
    }
)
# By model type, patterns in tensor names and what vLLM's model calls them.
_RENAMED = MappingProxyType(
    {
        "gemma3_text": {r"vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
        "laguna": {"experts.e_score_correction_bias": "gate.e_score_correction_bias"},
        "olmo_hybrid": {
            "attention_layer_norm": "input_layernorm",
            "feedforward_layer_norm": "post_attention_layernorm",
        },
    }
)
# Each of Dory's layers is two in vLLM. A name's part gives which of the two, and its name there.
_DORY_PARTS = MappingProxyType(
    {
        "self_attn": (0, "mixer"),
        "lambda_1": (0, "attn_alpha"),
        "mlp": (1, "mixer"),
        "lambda_2": (1, "mlp_alpha"),
    }
)
_DORY_LAYER = re.compile(rf"layers\.(\d+)\.({'|'.join(_DORY_PARTS)})\b")
_CONV_PART = re.compile(r"(?<=\.)([qkv])_(?=conv1d\.weight$)")


def _kimi_keys(hf_config: Any) -> dict[str, Any]:
    numbered = list(enumerate(hf_config.layer_types, 1))
    linear_attn_config = {
        "kda_layers": [number for number, kind in numbered if kind == "linear_attention"],
        "full_attn_layers": [number for number, kind in numbered if kind == "full_attention"],
        "head_dim": hf_config.linear_head_dim,
        "num_heads": hf_config.linear_num_heads,
        "short_conv_kernel_size": hf_config.linear_conv_kernel_dim,
    }
    num_dense = hf_config.mlp_layer_types.count("dense")
    hf_config.update({"first_k_dense_replace": num_dense, "mla_use_nope": True})
    return {"linear_attn_config": linear_attn_config}


def _mimo_keys(hf_config: Any) -> dict[str, Any]:
    rope = hf_config.rope_parameters
    return {
        "hybrid_layer_pattern": [int(x == "sliding_attention") for x in hf_config.layer_types],
        "moe_layer_freq": [int(x == "sparse") for x in hf_config.mlp_layer_types],
        "layernorm_epsilon": hf_config.rms_norm_eps,
        "rope_theta": rope["full_attention"]["rope_theta"],
        "partial_rotary_factor": rope["full_attention"]["partial_rotary_factor"],
        "sliding_window_size": hf_config.sliding_window,
        "add_swa_attention_sink_bias": True,
        "swa_rope_theta": rope["sliding_attention"]["rope_theta"],
        "swa_num_attention_heads": hf_config.num_attention_heads,
        "swa_num_key_value_heads": 2 * hf_config.num_key_value_heads,
        "swa_head_dim": hf_config.head_dim,
        "swa_v_head_dim": hf_config.v_head_dim,
    }


def add_implied_keys(hf_config: Any, model_type: str) -> None:
    """Give a config the keys that vLLM reads, and that transformers hard-codes or names its way."""
    implied: dict[str, Any] = dict(_IMPLIED_KEYS.get(model_type, {}))
    if indexer_types := getattr(hf_config, "indexer_types", None):
        implied["index_topk_pattern"] = "".join("F" if x == "full" else "S" for x in indexer_types)
    if model_type == "ministral3" and (
        beta := hf_config.rope_parameters.get("llama_4_scaling_beta")
    ):
        key = "original_max_position_embeddings"
        implied["llama_4_scaling"] = {"beta": beta, key: hf_config.rope_parameters[key]}
    if model_type == "minimax_m2":
        implied["rotary_dim"] = hf_config.head_dim
    if model_type == "kimi_linear" and hasattr(hf_config, "linear_head_dim"):
        implied |= _kimi_keys(hf_config)
    if model_type == "mimo_v2_flash" and not hasattr(hf_config, "hybrid_layer_pattern"):
        implied |= _mimo_keys(hf_config)
    hf_config.update(
        {key: x for key, x in implied.items() if getattr(hf_config, key, None) is None}
    )
    # vLLM would use grouped top-k routing even here.
    if model_type == "deepseek_v2" and hf_config.topk_method == "greedy":
        hf_config.update({"n_group": 1, "topk_group": 1})


def _in_dory_layer(match: re.Match[str]) -> str:
    half, name = _DORY_PARTS[match[2]]
    return f"layers.{2 * int(match[1]) + half}.{name}"


def with_vllm_names(
    weights: Iterable[tuple[str, Tensor]], model_type: str
) -> Iterator[tuple[str, Tensor]]:
    """Yield a checkpoint's tensors under the names that vLLM's model of this type loads."""
    conv_parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in weights:
        for saved, loaded in _RENAMED.get(model_type, {}).items():
            name = re.sub(saved, loaded, name)
        if model_type == "dory":
            name = _DORY_LAYER.sub(_in_dory_layer, name)
        # transformers cuts this weight in thirds, whatever the sizes of q, k and v.
        if model_type == "olmo_hybrid" and (part := _CONV_PART.search(name)):
            name = _CONV_PART.sub("", name)
            conv_parts[name][part[1]] = tensor.clone()
            if len(conv_parts[name]) < 3:
                continue
            tensor = torch.cat([conv_parts[name].pop(x) for x in "qkv"])
        yield name, tensor


def orient_experts(model: nn.Module, stored: Mapping[str, TensorInfo]) -> bool:
    """Return whether `model.load_weights` is to take stacks of experts as [num_experts, K, N].

    Qwen3-VL's are published so, as vLLM expects. transformers saves them as [num_experts, N, K],
    and this tells the model's layers if `stored` has such stacks.
    """
    # Each stack's (K or N, N or K), with the side that is the hidden size first if it is [N, K].
    sides = [x.shape[1:] for name, x in stored.items() if name.endswith("experts.down_proj")]
    sides += [x.shape[:0:-1] for name, x in stored.items() if name.endswith("experts.gate_up_proj")]
    flagged: list[Any] = [
        x for x in model.modules() if getattr(x, "is_fused_checkpoint_transposed", False)
    ]
    if flagged and any(a == flagged[0].moe_config.hidden_dim != b for a, b in sides):
        for layer in flagged:
            layer.is_fused_checkpoint_transposed = False
        return False
    names = {type(module).__name__ for module in model.modules()}
    return bool(flagged or names & {"GptOssModel", "Llama4Model"})
