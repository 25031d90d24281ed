"""Tiny random checkpoints, written by transformers."""

import transformers

from vllm_piton.selftest.checkpoints import VOCAB_SIZE, random_prompts, write_checkpoint

__all__ = [
    "CONFIGS",
    "EXPERT_CONFIGS",
    "VOCAB_SIZE",
    "WINDOW",
    "random_prompts",
    "write_checkpoint",
]

WINDOW = 40

_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_SLIDING_WINDOW = {
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 40,
    "query_pre_attn_scalar": 24,
}

_MLA = _SIZES | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "kv_lora_rank": 72,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 40,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# Published checkpoints state these, and vLLM goes by them.
_V3 = _MLA | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "q_lora_rank": 48}
_PUBLISHED_MLA_SIZES = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}

EXPERT_CONFIGS = {
    "deepseek_v2": lambda: transformers.DeepseekV2Config(
        **_MLA, q_lora_rank=None, topk_method="group_limited_greedy"
    ),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(**_V3, rope_parameters=dict(_YARN)),
    "deepseek_v3_wide": lambda: transformers.DeepseekV3Config(
        **_V3 | _PUBLISHED_MLA_SIZES, rope_parameters=dict(_YARN)
    ),
    "mixtral": lambda: transformers.MixtralConfig(**_SIZES, num_local_experts=5),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **_SIZES, head_dim=32, num_experts=9, num_experts_per_tok=3, moe_intermediate_size=64
    ),
    # Attention sinks, biases on the experts, and a clamped, interleaved gate.
    "gpt_oss": lambda: transformers.GptOssConfig(
        **_SIZES | _SLIDING_WINDOW,
        num_local_experts=6,
        num_experts_per_tok=2,
        rope_parameters=_YARN | {"mscale": None, "mscale_all_dim": None, "truncate": False},
    ),
    # Its router is called outside vLLM's MoE runner.
    "glm4_moe": lambda: transformers.Glm4MoeConfig(
        **_SIZES,
        head_dim=32,
        n_routed_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        routed_scaling_factor=2.5,
    ),
    # Chunked local attention, layers without RoPE, and routing weights on the experts' inputs.
    "llama4": lambda: transformers.Llama4TextConfig(
        **_SIZES | {"num_hidden_layers": 4},
        head_dim=32,
        intermediate_size_mlp=128,
        num_local_experts=4,
        interleave_moe_layer_step=2,
        attention_chunk_size=64,
        floor_scale=16,
    ),
    # Through vLLM's Transformers back end, with a gated shared expert.
    "qwen2_moe": lambda: transformers.Qwen2MoeConfig(
        **_SIZES,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=64,
    ),
}

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_SIZES, tie_word_embeddings=True, mlp_bias=True),
    "qwen2": lambda: transformers.Qwen2Config(**_SIZES),
    "qwen3": lambda: transformers.Qwen3Config(**_SIZES, head_dim=32),
    "mistral": lambda: transformers.MistralConfig(**_SIZES, sliding_window=WINDOW),
    "gemma3": lambda: transformers.Gemma3TextConfig(**_SIZES | _SLIDING_WINDOW),
    # Soft caps on attention and on the logits.
    "gemma2": lambda: transformers.Gemma2Config(
        **_SIZES | _SLIDING_WINDOW, attn_logit_softcapping=3.0, final_logit_softcapping=5.0
    ),
    # ALiBi.
    "bloom": lambda: transformers.BloomConfig(
        vocab_size=VOCAB_SIZE, hidden_size=96, n_layer=2, n_head=6
    ),
    # Interleaved RoPE, and norms that Piton has no kernel for.
    "cohere": lambda: transformers.CohereConfig(**_SIZES, logit_scale=0.5),
}
