"""transformers configs of the tiny SSM, DSA and DeepSeek V4 models."""

import math
from copy import deepcopy

import transformers

from tests.support.checkpoints import VOCAB_SIZE

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
DENSE = SIZES | {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 64}
GDN_HYBRID = DENSE | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# `kv_lora_rank` and the head sizes keep their defaults, which are the published ones.
MLA_MOE = SIZES | {
    "intermediate_size": 192,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_INDEXER = {"index_topk": 24, "index_n_heads": 32}
V4 = SIZES | {
    "head_dim": 128,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 20,
    "index_topk": 8,
    "index_n_heads": 32,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
}

NEMOTRON = {name: size for name, size in DENSE.items() if name != "num_hidden_layers"} | {
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
    # An older transformers takes the default of time_step_min for the limit.
    "time_step_limit": (0.001, math.inf),
}
NEMOTRON_3 = NEMOTRON | {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 80,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
# With the keys of the published config.json.
KIMI = SIZES | {
    "intermediate_size": 192,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "num_experts": 8,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 2.446,
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "head_dim": 32,
        "num_heads": 4,
        "short_conv_kernel_size": 4,
    },
}
# With the keys of the published config.json, and its sizes of a latent and of the indexer's keys.
GLM5_NEXT = SIZES | {
    "intermediate_size": 192,
    "num_key_value_heads": 4,
    "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "linear_attn_config": {"num_heads": 4, "head_dim": 32, "gate_lower_bound": -5.0},
    "q_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 96,
    "index_topk": 40,
    "index_kpool": 4,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
}

CONFIGS = {
    "qwen3_next": lambda: transformers.Qwen3NextConfig(
        **GDN_HYBRID,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
    ),
    "qwen3_5": lambda: transformers.Qwen3_5TextConfig(**GDN_HYBRID),
    "mamba2": lambda: transformers.Mamba2Config(
        vocab_size=VOCAB_SIZE,
        hidden_size=128,
        num_hidden_layers=2,
        num_heads=8,
        head_dim=32,
        state_size=16,
        n_groups=2,
        chunk_size=32,
    ),
    "nemotron_h": lambda: transformers.NemotronHConfig(
        **NEMOTRON, layers_block_type=["mamba", "attention", "mlp", "mamba"]
    ),
    # Experts without a gate, which work in a narrower space.
    "nemotron_3": lambda: transformers.NemotronHConfig(
        **NEMOTRON_3, moe_latent_size=64, layers_block_type=["mamba", "moe", "attention", "moe"]
    ),
    "kimi_linear": lambda: transformers.KimiLinearConfig(**deepcopy(KIMI)),
    "deepseek_v32": lambda: transformers.DeepseekV32Config(
        **MLA_MOE | _INDEXER | {"num_hidden_layers": 2}
    ),
    # The indexer has interleaved RoPE, and every second layer reuses the previous layer's top-k.
    "glm_dsa": lambda: transformers.GlmMoeDsaConfig(
        **MLA_MOE | _INDEXER, indexer_types=["full", "shared"] * 2
    ),
    "deepseek_v4": lambda: transformers.DeepseekV4Config(
        **V4,
        partial_rotary_factor=0.5,
        layer_types=[
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "compressed_sparse_attention",
        ],
        compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        mlp_layer_types=["hash_moe", "moe", "moe", "moe"],
    ),
}
