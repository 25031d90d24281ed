"""Rebuilds a model's config.json from its GGUF metadata.

Where the converter leaves a value out, this takes what llama.cpp assumes.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from gguf import ExpertGatingFuncType
from gguf import GGMLQuantizationType as Type
from transformers.integrations.gguf import get_gguf_config

from vllm_piton.plugin.gguf.rope import rope_parameters
from vllm_piton.quant.gguf.model import GgufModel

Config = dict[str, Any]
_GEMMA_27B_LAYERS = 62


def hf_config(model: GgufModel) -> Config:
    """Return the content of config.json. `model` is of a known family."""
    if model.get(".attention.causal") is False:
        raise model.error("is of a bidirectional model. Serve its own checkpoint instead.")
    hidden_size, num_heads = model.count(".embedding_length"), model.count(".attention.head_count")
    ids = {
        f"{name}_token_id": model.count(f"tokenizer.ggml.{key}_token_id", None, least=0)
        for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"))
    }
    common = {
        "dtype": dtype_of(model),
        "hidden_size": hidden_size,
        "intermediate_size": model.count(".feed_forward_length", 0, least=0),
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": model.count(".attention.head_count_kv", num_heads),
        "head_dim": model.count(".attention.key_length", hidden_size // num_heads),
        "max_position_embeddings": model.count(".context_length"),
        "rms_norm_eps": model.number(".attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(model),
        "attention_bias": model.has_layer_tensor("attn_output.bias"),
        **embedding_keys(model),
        **ids,
    }
    return _FAMILIES[model.architecture](model, common)


def embedding_keys(model: GgufModel) -> Config:
    """Return the keys of config.json that say which embeddings the file has."""
    if not (embedding := model.tensors.get("token_embd.weight")):
        raise model.error("lacks the tensor 'token_embd.weight'. Convert the model again.")
    is_tied = "output.weight" not in model.tensors
    return {"vocab_size": embedding.shape[0], "tie_word_embeddings": is_tied}


def dtype_of(model: GgufModel) -> str:
    """Return the dtype that holds a float file's matrices exactly, and for others bfloat16."""
    types = {x.type for x in model.tensors.values()}
    if types == {Type.F32}:
        return "float32"
    # Gemma 3 overflows float16.
    is_half = types <= {Type.F32, Type.F16} and model.architecture != "gemma3"
    return "float16" if is_half else "bfloat16"


def _named(model_type: str, prefix: str) -> Config:
    return {"model_type": model_type, "architectures": [f"{prefix}ForCausalLM"]}


def _experts(model: GgufModel, count_key: str) -> Config:
    return {
        count_key: model.count(".expert_count"),
        "num_experts_per_tok": model.count(".expert_used_count"),
    }


def _layer_types(model: GgufModel, default_period: int) -> list[str]:
    """Return each layer's kind of attention. The last of each period has no sliding window."""
    key, layers = ".attention.sliding_window_pattern", range(model.num_layers)
    if isinstance(model.get(key), list):
        slides = model.items(key, int)
    else:
        slides = [(i + 1) % model.count(key, default_period) for i in layers]
    has_window = model.count(".attention.sliding_window", 0, least=0)
    return ["sliding_attention" if x and has_window else "full_attention" for x in slides]


def _llama(model: GgufModel, config: Config) -> Config:
    if model.count(".expert_count", 0, least=0):
        return config | _named("mixtral", "Mixtral") | _experts(model, "num_local_experts")
    return config | _named("llama", "Llama") | {"mlp_bias": model.has_layer_tensor("ffn_up.bias")}


def _mistral3(model: GgufModel, config: Config) -> Config:
    if not (beta := model.number(".attention.temperature_scale", 0)):
        return _llama(model, config)
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config | _named("ministral3", "Ministral3") | {"sliding_window": None}


def _granite(model: GgufModel, config: Config) -> Config:
    config |= {
        "attention_multiplier": model.number(
            ".attention.scale", max(config["head_dim"], 1) ** -0.5
        ),
        "embedding_multiplier": model.number(".embedding_scale", 1.0),
        "residual_multiplier": model.number(".residual_scale", 1.0),
        "logits_scaling": model.number(".logit_scale", 1.0),
    }
    if model.architecture == "granite":
        return _llama(model, config) | _named("granite", "Granite")
    return config | _named("granitemoe", "GraniteMoe") | _experts(model, "num_local_experts")


def _qwen3_moe(model: GgufModel, config: Config) -> Config:
    size = model.count(".expert_feed_forward_length")
    config |= {"moe_intermediate_size": size, "norm_topk_prob": True}
    return config | _named("qwen3_moe", "Qwen3Moe") | _experts(model, "num_experts")


def _qwen35(model: GgufModel, config: Config) -> Config:
    metadata = model.metadata | {"tokenizer.ggml.tokens": config["vocab_size"]}
    try:
        converted = get_gguf_config(metadata, tuple(model.tensors))
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise model.error(f"lacks a sound value for Qwen3.5 ({error!r}).") from None
    is_ssm = (f"blk.{i}.ssm_conv1d.weight" in model.tensors for i in range(model.num_layers))
    return (converted | config) | {
        "rope_parameters": converted["rope_parameters"] | config["rope_parameters"],
        "layer_types": ["linear_attention" if x else "full_attention" for x in is_ssm],
        "mtp_num_hidden_layers": model.num_mtp_layers,
    }


def _gemma3(model: GgufModel, config: Config) -> Config:
    is_27b = model.num_layers == _GEMMA_27B_LAYERS
    per_head = config["hidden_size"] // config["num_attention_heads"]
    theta = model.number(".rope.freq_base_swa", model.number(".rope.local.freq_base", 1e4))
    local = {"rope_type": "default", "rope_theta": theta}
    # Ollama's converter writes Gemma 2's cap where the checkpoint has none.
    is_ollamas = model.get(".rope.global.freq_base") is not None
    cap = None if is_ollamas else model.number(".final_logit_softcapping", None)
    return (config | _named("gemma3_text", "Gemma3")) | {
        "layer_types": _layer_types(model, 6),
        "sliding_window": model.count(".attention.sliding_window", None, least=0),
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
        "query_pre_attn_scalar": per_head if is_27b else config["head_dim"],
        "final_logit_softcapping": cap,
    }


def _deepseek_experts(model: GgufModel) -> Config:
    return _experts(model, "n_routed_experts") | {
        "first_k_dense_replace": model.count(".leading_dense_block_count", 0, least=0),
        "moe_intermediate_size": model.count(".expert_feed_forward_length"),
        "n_shared_experts": model.count(".expert_shared_count", 0, least=0),
        "routed_scaling_factor": model.number(".expert_weights_scale", 1.0),
        "norm_topk_prob": bool(model.get(".expert_weights_norm")),
        "n_group": model.count(".expert_group_count", 1, least=0) or 1,
        "topk_group": model.count(".expert_group_used_count", 1, least=0) or 1,
        "num_nextn_predict_layers": model.num_mtp_layers,
    }


def _deepseek(model: GgufModel, config: Config) -> Config:
    # Files from before the converter split `kv_b_proj` have no keys of their own for MLA.
    key_size, value_size = (
        model.count(f".attention.{x}_length_mla", 0) or model.count(f".attention.{x}_length")
        for x in ("key", "value")
    )
    del config["head_dim"]
    config |= _deepseek_experts(model) | {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": model.count(".attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": model.count(".attention.kv_lora_rank"),
        "qk_rope_head_dim": model.count(".rope.dimension_count"),
        "qk_nope_head_dim": key_size - model.count(".rope.dimension_count"),
        "v_head_dim": value_size,
    }
    if model.get(".attention.temperature_scale"):
        raise model.error("scales attention by position, which Piton does not read for deepseek2.")
    if model.has_layer_tensor("exp_probs_b.bias"):
        is_softmax = model.get(".expert_gating_func") == ExpertGatingFuncType.SOFTMAX
        scoring = {"scoring_func": "softmax" if is_softmax else "sigmoid"}
        return config | _named("deepseek_v3", "DeepseekV3") | scoring | {"topk_method": "noaux_tc"}
    method = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    return config | _named("deepseek_v2", "DeepseekV2") | {"topk_method": method}


def _glm4_moe(model: GgufModel, config: Config) -> Config:
    share = model.count(".rope.dimension_count") / max(config["head_dim"], 1)
    return (config | _named("glm4_moe", "Glm4Moe") | _deepseek_experts(model)) | {
        "rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": share},
        "partial_rotary_factor": share,
        "attention_bias": any(map(model.has_layer_tensor, ("attn_q.bias", "attn_qkv.bias"))),
        "use_qk_norm": model.has_layer_tensor("attn_q_norm.weight"),
    }


def _gpt_oss(model: GgufModel, config: Config) -> Config:
    return (config | _named("gpt_oss", "GptOss") | _experts(model, "num_local_experts")) | {
        "intermediate_size": model.count(".expert_feed_forward_length"),
        "layer_types": _layer_types(model, 2),
        "sliding_window": model.count(".attention.sliding_window"),
    }


# By `general.architecture`. Each completes the keys that all families have.
_FAMILIES: Mapping[str, Callable[[GgufModel, Config], Config]] = MappingProxyType(
    {
        "llama": _llama,
        "mistral3": _mistral3,
        "granite": _granite,
        "granitemoe": _granite,
        "qwen2": lambda _, config: config | _named("qwen2", "Qwen2"),
        "qwen3": lambda _, config: config | _named("qwen3", "Qwen3"),
        "qwen3moe": _qwen3_moe,
        "qwen35": _qwen35,
        "qwen35moe": _qwen35,
        "gemma3": _gemma3,
        "deepseek2": _deepseek,
        "glm4moe": _glm4_moe,
        "gpt-oss": _gpt_oss,
    }
)
