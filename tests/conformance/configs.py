"""Each architecture's default configuration, with its sizes cut down."""

from dataclasses import fields

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.model_executor.models import ModelRegistry

from tests.support.checkpoints import VOCAB_SIZE

# Of `dynamic_rope_config`. A trial's long request exceeds it.
TRAINED_LEN = 64
# Each size under all its names.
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
# By model type: what its published checkpoints state, or what follows from the sizes above.
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2, "conv_L_cache": 3}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
_OWN = {
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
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
    "kimi_linear": _LINEAR,
    "lfm2": _CONVOLUTIONS | {"block_dim": 128, "conv_dim": 128, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLUTIONS,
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
    # transformers blanks that row of its tied head whenever it loads it.
    "youtu": {"pad_token_id": None},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _is_for_text(model_type):
    names = {each.name for each in fields(CONFIG_MAPPING[model_type])}
    return not names & {"text_config", "vision_config", "audio_config"}


def architectures():
    """Each with its model type."""
    known = set(ModelRegistry.get_supported_archs())
    named = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    pairs = ((name, kind) for kind, name in named if name in known and _is_for_text(kind))
    return dict(sorted(pairs, key=lambda pair: (pair[0], _is_own(*pair))))


def _is_own(architecture, model_type):
    """Other model types may borrow an architecture."""
    return CONFIG_MAPPING[model_type].__name__.startswith(architecture.removesuffix("ForCausalLM"))


def _cut_down(kind, model_type):
    names = {each.name for each in fields(kind)}
    given = {name: size for name, size in _BY_NAME.items() if name in names}
    if "kv_lora_rank" in given:
        given["num_key_value_heads"] = given["num_attention_heads"]
        given.pop("head_dim", None)
    return given | _OWN.get(model_type, {})


def tiny_config(architecture):
    kind = CONFIG_MAPPING[model_type := architectures()[architecture]]
    return kind(**_cut_down(kind, model_type))


def dynamic_rope_config(architecture):
    """The tiny configuration with dynamic NTK in the place of plain RoPE. None if it has none."""
    config = tiny_config(architecture)
    stated = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in stated.values() if isinstance(each, dict)]
    plain = [each for each in by_layer_type or [stated] if each.get("rope_type") == "default"]
    for parameters in plain:
        parameters.update(rope_type="dynamic", factor=4.0)
    config.max_position_embeddings = TRAINED_LEN
    return config if plain else None
