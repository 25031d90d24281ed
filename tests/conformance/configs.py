"""A tiny transformers config for each architecture: its default config, with small sizes."""

from dataclasses import fields

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.model_executor.models import ModelRegistry

from tests.support.checkpoints import VOCAB_SIZE

# The trained length in `dynamic_rope_config`. A trial's long request exceeds it.
TRAINED_LEN = 64
# Each size, under all the config keys that models use for it.
_SIZES = {
    "vocab_size vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size n_embd d_model word_embed_proj_dim": 128,
    "intermediate_size ffn_dim n_inner ffn_hidden_size": 192,
    "intermediate_size_mlp dense_intermediate_size": 192,
    "num_hidden_layers n_layer n_layers num_layers": 4,
    "num_attention_heads n_head n_heads": 4,
    "num_key_value_heads num_kv_heads": 2,
    "head_dim v_head_dim qk_nope_head_dim index_head_dim": 32,
    "rotary_dim qk_rope_head_dim": 16,
    "kv_lora_rank q_lora_rank": 48,
    "max_position_embeddings n_positions max_seq_len": 512,
    "sliding_window index_topk": 40,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_k moe_topk": 2,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 64,
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size": 64,
    "n_group": 2,
    "topk_group first_k_dense_replace num_dense_layers": 1,
    "linear_key_head_dim linear_value_head_dim state_size ssm_state_size mamba_d_state": 16,
    "linear_num_key_heads n_groups": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads mamba_num_heads": 8,
    "mamba_d_head mamba_head_dim mamba_chunk_size chunk_size": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_BY_NAME = {name: size for names, size in _SIZES.items() for name in names.split()}
# By model type: the values of its published checkpoints, or what follows from the sizes above.
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2, "conv_L_cache": 3}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
_OVERRIDES = {
    # Its learned scales are divided by this range. At 0.02, random ones make the model chaotic.
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 1.0},
    "falcon": {"ffn_hidden_size": 512},
    "falcon_h1": {"mamba_d_ssm": 256},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 64},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "granitemoehybrid": _LINEAR,
    "hy_v3": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 64,
        "route_norm": True,
        "qk_norm": True,
    },
    "kimi_linear": _LINEAR | {"linear_num_heads": 4, "linear_head_dim": 32},
    "lfm2": _CONVOLUTIONS | {"block_dim": 128, "conv_dim": 128, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLUTIONS,
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {
        "head_dim": 16,
        "zero_expert_num": 2,
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mamba2": {"num_heads": 8},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    # transformers ignores its window.
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mlp", "mamba"],
        "sliding_window": None,
    },
    # transformers zeroes the padding token's row of the tied lm_head at each load.
    "youtu": {"pad_token_id": None},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _is_for_text(model_type):
    names = {field.name for field in fields(CONFIG_MAPPING[model_type])}
    return not names & {"text_config", "vision_config", "audio_config"}


def architectures():
    """Return the model type of each text architecture that both vLLM and transformers know."""
    known = set(ModelRegistry.get_supported_archs())
    named = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    pairs = ((name, x) for x, name in named if name in known and _is_for_text(x))
    return dict(sorted(pairs, key=lambda pair: (pair[0], _is_primary_model_type(*pair))))


def _is_primary_model_type(architecture, model_type):
    """Other model types may reuse an architecture's class."""
    return CONFIG_MAPPING[model_type].__name__.startswith(architecture.removesuffix("ForCausalLM"))


def _tiny_sizes(config_cls, model_type):
    names = {field.name for field in fields(config_cls)}
    sizes = {name: size for name, size in _BY_NAME.items() if name in names}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
        sizes.pop("head_dim", None)
    return sizes | _OVERRIDES.get(model_type, {})


def tiny_config(architecture):
    """Return the architecture's default config, with small sizes."""
    config_cls = CONFIG_MAPPING[model_type := architectures()[architecture]]
    return config_cls(**_tiny_sizes(config_cls, model_type))


def dynamic_rope_config(architecture):
    """Return the tiny config with dynamic NTK for its default RoPE, or None if it has no such."""
    config = tiny_config(architecture)
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [x for x in rope_parameters.values() if isinstance(x, dict)]
    plain = [x for x in by_layer_type or [rope_parameters] if x.get("rope_type") == "default"]
    for parameters in plain:
        parameters.update(rope_type="dynamic", factor=4.0)
    config.max_position_embeddings = TRAINED_LEN
    return config if plain else None
